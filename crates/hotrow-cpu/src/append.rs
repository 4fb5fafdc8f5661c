//! Filling memory from front to back, past the caches if asked. An ordinary store first reads the line that it writes.

/// What one streaming store writes, and is aligned to.
#[cfg(target_arch = "x86_64")]
const UNIT: usize = 16;

pub struct Appender<'a> {
    unwritten: &'a mut [u8],
    streams: bool,
}

impl<'a> Appender<'a> {
    pub fn new(output: &'a mut [u8], past_caches: bool) -> Self {
        Self { unwritten: output, streams: past_caches }
    }

    #[inline(always)]
    fn take(&mut self, bytes: usize) -> &'a mut [u8] {
        self.unwritten.split_off_mut(..bytes).expect("within the output")
    }

    pub fn zeros(&mut self, bytes: usize) {
        self.take(bytes).fill(0);
    }

    #[inline(always)]
    pub fn copy(&mut self, from: &[u8]) {
        let to = self.take(from.len());
        // A line that got both kinds of store would be slower than either.
        #[cfg(target_arch = "x86_64")]
        if self.streams && (to.as_ptr().addr() | to.len()).is_multiple_of(UNIT) {
            use std::arch::x86_64::_mm_stream_si128;
            for (to, from) in to.as_chunks_mut::<UNIT>().0.iter_mut().zip(from.as_chunks::<UNIT>().0) {
                // SAFETY: `to` is aligned, and stays borrowed until `drop` has fenced.
                unsafe { _mm_stream_si128(to.as_mut_ptr().cast(), bytemuck::cast(*from)) };
            }
            return;
        }
        to.copy_from_slice(from);
    }
}

impl Drop for Appender<'_> {
    fn drop(&mut self) {
        if self.streams {
            // SAFETY: SSE is part of x86-64.
            #[cfg(target_arch = "x86_64")]
            unsafe {
                std::arch::x86_64::_mm_sfence();
            }
        }
    }
}

#[test]
fn rows_of_any_size_arrive_whole() {
    for (row_bytes, past_caches) in
        [2, 16, 24, 48, 64, 400].into_iter().flat_map(|bytes| [(bytes, false), (bytes, true)])
    {
        let (rows, mut output): (Vec<_>, _) =
            ((0..5 * row_bytes).map(|byte| (byte % 251) as u8 + 1).collect(), [255u128; 160]);
        let output = &mut bytemuck::cast_slice_mut(&mut output)[..6 * row_bytes];
        let mut appender = Appender::new(output, past_caches);
        appender.zeros(row_bytes);
        rows.chunks(row_bytes).for_each(|row| appender.copy(row));
        drop(appender);
        assert_eq!(*output, [vec![0; row_bytes], rows].concat());
    }
}
