"""vLLM-Omni has no CPU platform. This one is enough for a pipeline that brings its own kernels."""

import psutil
import torch
from vllm.platforms.interface import PlatformEnum
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum


def activate():
    return f"{__name__}.CpuPlatform"


class CpuPlatform(OmniPlatform):
    _enum, _omni_enum = PlatformEnum.OOT, OmniPlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"
    device_control_env_var = "CPU_PLATFORM_VISIBLE_DEVICES"

    @classmethod
    def init_diffusion_worker_vllm_config(cls, vllm_config):
        from vllm.utils import mem_utils

        mem_utils.current_platform = cls()  # It was imported before the server made this vLLM's platform too.
        # The store that torch would make for the worker listens on every interface. One rank needs none.
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    @classmethod
    def get_torch_device(cls, local_rank=None):
        return torch.device("cpu")

    @classmethod
    def get_device_count(cls):
        return 1

    @classmethod
    def get_device_memory(cls, device=None):
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    @classmethod
    def get_free_memory(cls, device=None):
        return psutil.virtual_memory().available

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return psutil.Process().memory_info().rss

    max_memory_reserved = max_memory_allocated = get_current_memory_usage

    @classmethod
    def supports_torch_inductor(cls):
        return False

    @classmethod
    def do_nothing(cls, *_):
        pass

    set_device = synchronize = empty_cache = reset_peak_memory_stats = do_nothing
