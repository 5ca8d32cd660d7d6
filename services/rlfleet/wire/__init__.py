"""gRPC stubs, codecs and clients."""
