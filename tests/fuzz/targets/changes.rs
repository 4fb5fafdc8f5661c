//! Fuzzes [`hotrow_fuzz::changes`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    hotrow_fuzz::changes(input);
});
