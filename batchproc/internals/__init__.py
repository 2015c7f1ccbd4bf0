"""All that we know of other packages' private names: the SDK's, grpcio's, gevent's and multiprocessing's.

Code here may read its own thread's frames. It never writes to a frame, reads another thread's stack or counts
references. It logs nothing, and leaves every decision to its callers.
"""
