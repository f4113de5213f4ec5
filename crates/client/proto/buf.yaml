version: v2
lint:
  use: [STANDARD]
  # Write and WriteStream share their messages, and the service goes by the product's name.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_REQUEST_STANDARD_NAME, RPC_RESPONSE_STANDARD_NAME, SERVICE_SUFFIX]
