#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = rivelet_fuzz::rudp::run(input));
