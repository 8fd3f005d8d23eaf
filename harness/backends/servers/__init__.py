"""Back ends that stream from a server: the load generator, and what each kind of server is sent."""
