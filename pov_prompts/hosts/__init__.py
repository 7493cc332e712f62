"""How to run each family of models layer by layer, so that prompts can be inserted."""

from pov_prompts.hosts.base import Host
from pov_prompts.hosts.registry import host_of, host_type_of, register_host

__all__ = ["Host", "host_of", "host_type_of", "register_host"]
