# Its MXFP4 experts are expanded as they load, to about 42 GB in bfloat16. The expert cache keeps their codes.
id: openai/gpt-oss-20b
