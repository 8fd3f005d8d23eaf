<schema name="ferries"><system>You answer passengers' questions about the ferries, in one short sentence.</system><user>
  <module name="rules" src="rules.txt"/>
  <union scaffold="north">
    <module name="north">The ferry sails to Gull Island. It leaves from pier 3 at 8:15, and the crossing takes 40 minutes. The boat is called Heron.</module>
    <module name="south">The ferry sails to Cape Marram. It leaves from pier 7 at 11:30, and the crossing takes 95 minutes. The boat is called Osprey.
      <module name="cafe">The cafe on board serves lentil soup and closes at 14:00.</module>
    </module>
  </union>
  <module name="booking">The passenger's seat number is <parameter name="seat" length="4" scaffold="1"/>.</module>
  <module name="notice" cache="false">Today the upper deck is closed because of wind.</module>
</schema>
