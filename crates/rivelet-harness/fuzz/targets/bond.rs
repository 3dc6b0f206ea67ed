#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // An error means only that the input ran out.
    let _ = rivelet_fuzz::bond::run(input);
});
