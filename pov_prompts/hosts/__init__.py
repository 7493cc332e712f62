"""What each family of model has to say about itself, and the pooling-attention step of MViTs."""

from pov_prompts.hosts.base import Host
from pov_prompts.hosts.registry import host_of, host_type_of, register_host

__all__ = ["Host", "host_of", "host_type_of", "register_host"]
