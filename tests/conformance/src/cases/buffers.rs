//! What every backend promises of a new buffer: it is zeroed, and ready for any stream.

use hotrow::internals;
use hotrow_backend::{Buffer, Download, Launcher, Memory, Stream, kernel::CopyBytes};

use super::cases;
use crate::{Outcome, target::Rig};

cases! {
    a_large_buffer_starts_zeroed if |traits| !traits.small_bindings,
    a_new_buffer_keeps_what_the_fetch_stream_writes_first,
}

fn read(launcher: &Launcher, buffer: &Buffer) -> Outcome<Vec<u8>> {
    let mut bytes = vec![0; buffer.bytes()];
    launcher.download(&mut [Download { buffer, offset: 0, into: &mut bytes }])?;
    Ok(bytes)
}

/// A backend may take a large buffer straight from its driver, which may hand back memory that was just freed.
fn a_large_buffer_starts_zeroed(rig: &Rig) -> Outcome {
    // SAFETY: all the copies are on one stream.
    let launcher = unsafe { internals::launcher(&rig.device) };
    for _ in 0..3 {
        let buffer = launcher.allocate("a test", (16 << 20) + 16, Memory::Device)?;
        assert!(read(launcher, &buffer)?.iter().all(|&byte| byte == 0));
        launcher.upload(&buffer, 0, &vec![0xff_u8; buffer.bytes()])?;
        launcher.wait_idle()?;
    }
    Ok(())
}

/// wgpu zeroes a buffer when its first queue first uses it, unless that has been done.
fn a_new_buffer_keeps_what_the_fetch_stream_writes_first(rig: &Rig) -> Outcome {
    // SAFETY: each stream follows the other before it touches what the other wrote.
    let launcher = unsafe { internals::launcher(&rig.device) };
    let from = launcher.allocate_from("a test", &[7_u8; 16])?;
    launcher.follow(Stream::Fetch, Stream::Compute)?;
    let to = launcher.allocate("a test", 32, Memory::Device)?;
    launcher.run(Stream::Fetch, CopyBytes { from, from_offset: 0, to: to.clone(), to_offset: 16, bytes: 16 })?;
    launcher.follow(Stream::Compute, Stream::Fetch)?;
    assert_eq!(read(launcher, &to)?, [[0; 16], [7; 16]].concat());
    Ok(())
}
