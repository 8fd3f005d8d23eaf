id: ibm-granite/granite-3.1-1b-a400m-instruct
