// How a block's threads are numbered, on a device whose waves kernels may not use.

struct Invocation { @builtin(local_invocation_index) index: u32 }

fn index_in_block(invocation: Invocation) -> u32 { return invocation.index; }
