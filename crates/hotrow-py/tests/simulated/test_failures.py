"""Failures of the driver, which only the simulator can be told to have."""

from test_process import output_of


def test_a_new_module_opens_a_failed_device_afresh():
    script = """
        import ctypes, os, pytest, sys, torch
        sys.path.append("tests")
        from support import Location, bags, row_7, step
        cpu, hip = torch.device("cpu"), ctypes.CDLL(os.path.join(os.environ["ROCM_PATH"], "lib/libamdhip64.so"))
        old = bags(cpu, [(8, 4)], Location.DEVICE, backend="hip", learning_rate=1)
        hip.hotrowSimFail(b"hipModuleLaunchKernel:0:719")
        for _ in range(2):
            with pytest.raises(RuntimeError, match="hipModuleLaunchKernel"):
                step(old, cpu)
        new = bags(cpu, [(8, 4)], Location.DEVICE, backend="hip", learning_rate=1)
        step(new, cpu)
        print(row_7(new))
    """
    assert output_of(script) == "[-1.0]\n"
