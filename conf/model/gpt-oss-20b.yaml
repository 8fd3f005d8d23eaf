# Its MXFP4 experts are expanded as they load, to about 42 GB in bfloat16.
id: openai/gpt-oss-20b
