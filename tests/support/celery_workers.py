"""Running a real Celery worker with no broker server."""

FILESYSTEM_BROKER = """
import celery.platforms
# With this broker a thread forks the replacement children, and it ends as the pool closes. The parent-death
# signal would then kill them, sometimes with a lock held that the worker needs for its own exit.
celery.platforms.set_pdeathsig = lambda name: None

broker_url = "filesystem://"
broker_transport_options = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], "queue")
broker_transport_options["polling_interval"] = 0.1
worker_prefetch_multiplier = 0
worker_enable_remote_control = False
"""
"""The text of a configuration module. The broker needs a folder named `queue`."""
