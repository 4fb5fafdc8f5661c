//! What hotrow asks of Vulkan itself, through wgpu's hal, because wgpu does not offer it. Under any other API the
//! functions return `None`.

mod memory;
mod two_queues;

use ash::vk;
use hotrow_backend::{Error, error};
pub use memory::{dedicated_buffer, memory_bytes};
pub use two_queues::{Pairing, mirror, open_two_queues};
use wgpu::hal::vulkan::InstanceShared;

/// The version of Vulkan that may be used with a card.
fn version_of(instance: &InstanceShared, card: vk::PhysicalDevice) -> u32 {
    // SAFETY: this only reads a property of one of the instance's cards.
    let properties = unsafe { instance.raw_instance().get_physical_device_properties(card) };
    properties.api_version.min(instance.instance_api_version())
}

fn convert(failure: vk::Result) -> Error {
    match failure {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
            error!(OutOfMemory, "the adapter has no room")
        }
        other => error!(Device, "Vulkan: {other}"),
    }
}
