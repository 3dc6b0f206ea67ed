//! The example's generated code is committed, so that this crate has no build script and its users
//! build no protobuf compiler.

use std::fs;

#[test]
fn committed_code_is_what_the_proto_file_generates() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/greeter");
    let scratch = env!("CARGO_TARGET_TMPDIR");
    let descriptors = protox::compile(["greeter.proto"], [folder]).unwrap();
    let generator = tonic_prost_build::configure().out_dir(scratch);
    generator.compile_fds(descriptors).unwrap();

    let [fresh, committed] = [scratch, folder].map(|folder| format!("{folder}/greeter.rs"));
    assert!(
        fs::read(&fresh).unwrap() == fs::read(&committed).unwrap(),
        "it is out of date: cp {fresh} {committed}"
    );
}
