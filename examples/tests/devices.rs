//! Runs `devices` as a user would.

mod programs;

use std::path::Path;

use hotrow::{BackendKind, Device};

fn run(variables: &[(&str, &str)]) -> String {
    let mut command = programs::command(env!("CARGO_BIN_EXE_devices"), Path::new("."), "");
    programs::outcome(command.envs(variables.iter().copied())).unwrap()
}

#[test]
fn it_lists_each_device_with_its_limits() {
    let printed = run(&[]);
    let backends = [BackendKind::Cpu, BackendKind::Wgpu, BackendKind::Cuda];
    for backend in backends.into_iter().filter(|&kind| programs::can_open(kind, "devices")) {
        let device = Device::open(backend).unwrap();
        let (_, own) = printed.split_once(&format!("{backend} 0: {}", device.name())).expect(&printed);
        let ids = own.split_once("ids in a batch").unwrap().1.split_whitespace().next().unwrap();
        assert_eq!(ids.replace(',', ""), device.limits().ids_per_batch.to_string());
    }
}

#[test]
fn without_a_gpu_it_says_what_is_missing() {
    let printed = run(&[("CUDA_VISIBLE_DEVICES", ""), ("HIP_VISIBLE_DEVICES", "-1"), ("WGPU_BACKEND", "noop")]);
    for says in ["cuda: unavailable", "NVIDIA driver", "hip: unavailable", "install the Vulkan loader", "opens cpu"] {
        assert!(printed.contains(says), "{printed}");
    }
}
