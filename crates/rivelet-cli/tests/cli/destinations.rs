//! What `--out` and `--address-file` can name.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Output;

use rustix::process::Signal;

use crate::support::{Place, RIVELET, assert_fails, json};

/// Runs a shell script in which `"$@"` is a `recv` that still needs its `--out`, and sends it `data`.
fn receive(place: &Place, script: &str, data: &str) -> Output {
    fs::write(place.path("original"), data).unwrap();
    let mut shell = place.command("sh");
    let receiver = place.listen(shell.args(["-ec", script, "sh", RIVELET, "recv", "--json"]));
    let mut sender = place.rivelet("send original @address --json");
    json(sender.output().unwrap());
    let output = receiver.output();
    assert!(output.status.success(), "{script}: {output:?}");
    output
}

fn read(place: &Place, name: &str) -> String {
    fs::read_to_string(place.path(name)).unwrap()
}

#[test]
fn descriptor_gets_the_data_alone_at_its_own_offset() {
    let place = Place::new();
    symlink("/dev/stdout", place.path("link")).unwrap();
    for (out, fd) in [
        ("-", 1),
        ("/dev/stdout", 1),
        ("link", 1),
        ("/proc/self/fd/1", 1),
        ("/dev/stderr", 2),
        ("/dev/fd/7", 7),
        ("/proc/thread-self/fd/7", 7),
    ] {
        for (redirect, kept) in [(">>", "old\n"), (">", "")] {
            fs::write(place.path("log"), "old\n").unwrap();
            let script = format!(
                r#"{{ echo before >&{fd}; "$@" --out {out}; echo after >&{fd}; }} {fd}{redirect}log"#
            );
            let output = receive(&place, &script, "data\n");
            let expected = format!("{kept}before\ndata\nafter\n");
            assert_eq!(read(&place, "log"), expected, "{script}");
            let result = if fd == 1 {
                output.stderr
            } else {
                output.stdout
            };
            assert!(result.ends_with(b"\"bytes\":5}\n"), "{script}");
        }
    }
    receive(&place, r#""$@" --out /dev/fd/3 >log 2>&1 3>&1"#, "data");
    assert_eq!(read(&place, "log"), "data");
    receive(&place, r#"exec 3>>log; "$@" --out /proc/$$/fd/3; :"#, "+");
    assert_eq!(read(&place, "log"), "data+");
}

#[test]
fn pipes_and_devices_are_streamed_to() {
    let place = Place::new();
    let data = "0123456789".repeat(500_000);
    for script in [
        r#""$@" --out - | cat >copy"#,
        r#"mkfifo early; cat early >copy & "$@" --out early; wait"#,
        r#"mkfifo late; "$@" --out late &
           until [ -e address ]; do sleep 0.01; done; cat late >copy; wait $!"#,
    ] {
        receive(&place, script, &data);
        assert!(read(&place, "copy") == data, "{script}");
        fs::remove_file(place.path("copy")).unwrap();
    }
    let output = receive(&place, r#""$@" --out /dev/null"#, &data);
    assert_eq!(json(output)["bytes"], data.len());
}

#[test]
fn stream_that_fails_or_is_interrupted_fails_the_sender() {
    let place = Place::new();
    fs::write(place.path("original"), vec![0; 5 << 20]).unwrap();
    let receiver = place.listen(&mut place.rivelet("recv --out /dev/full"));
    let sender = place.rivelet("send original @address").output().unwrap();
    for output in [sender, receiver.output()] {
        assert_fails(output, "cannot write \"/dev/full\": No space left");
    }

    // After its first byte nobody reads the pipe, so the write blocks.
    let (mut pipe, feed) = std::io::pipe().unwrap();
    let receiver = place.listen(place.rivelet("recv --out -").stdout(feed));
    let mut sender = place.rivelet("send original @address").spawn().unwrap();
    std::io::Read::read_exact(&mut pipe, &mut [0]).unwrap();
    receiver.signal(Signal::TERM);
    assert!(!receiver.output().status.success() && !sender.wait().unwrap().success());
}

#[test]
fn address_is_appended_to_a_log() {
    let place = Place::new();
    for target in ["-", "/dev/stdout", "/dev/fd/1"] {
        let script = format!(
            r#"echo old >log
            "$1" serve --listen 127.0.0.1:0 --address-file {target} >>log 2>/dev/null &
            trap 'kill $!' EXIT
            until [ "$(wc -l <log)" = 2 ]; do kill -0 $!; sleep 0.01; done
            "$1" ping "$(tail -n 1 log)" --count 1 --json"#
        );
        let mut shell = place.command("timeout");
        shell.args(["60", "sh", "-ec", &script, "sh", RIVELET]);
        assert_eq!(json(shell.output().unwrap())["received"], 1);
        assert!(read(&place, "log").starts_with("old\n"));
    }
}

#[test]
fn longest_name_works_and_keeps_its_mode() {
    let place = Place::new();
    let name = "n".repeat(255);
    let script = format!(r#""$@" --out {name}"#);
    receive(&place, &script, "first");
    fs::set_permissions(place.path(&name), PermissionsExt::from_mode(0o640)).unwrap();
    receive(&place, &script, "second");
    assert_eq!(read(&place, &name), "second");
    let mode = place.path(&name).metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    assert_eq!(place.names(), ["address", &name, "original"]);
}

#[test]
fn link_stays_and_its_target_is_written() {
    let place = Place::new();
    fs::create_dir(place.path("folder")).unwrap();
    symlink("real", place.path("folder/link")).unwrap();
    for data in ["made", "replaced"] {
        receive(&place, r#""$@" --out folder/link"#, data);
        assert!(place.path("folder/link").is_symlink());
        assert_eq!(read(&place, "folder/real"), data);
    }
}

#[test]
fn unwritable_target_fails_before_listening() {
    let place = Place::new();
    fs::create_dir(place.path("folder")).unwrap();
    fs::write(place.path("file"), "").unwrap();
    symlink("loop", place.path("loop")).unwrap();
    std::os::unix::net::UnixListener::bind(place.path("socket")).unwrap();
    let names = place.names();
    let check = |output: Output, words: &str| {
        assert!(!output.stderr.starts_with(b"listening"), "{output:?}");
        assert_fails(output, words);
        assert_eq!(place.names(), names);
    };
    for (target, words) in [
        ("no/copy", "cannot write \"no/copy\": No such file"),
        ("nodir/", "it names a directory"),
        ("nodir/.", "it names a directory"),
        ("file/", "Not a directory"),
        ("folder", "is not a regular file"),
        ("socket", "is not a regular file"),
        ("loop", "symbolic links"),
        (&"n".repeat(256), "File name too long"),
        ("/dev/fd/200", "that descriptor is not open"),
        ("/dev/stdin", "not open for writing"),
    ] {
        for command in [
            "recv --out",
            "recv --out copy --address-file",
            "serve --address-file",
        ] {
            let mut command = place.rivelet(&format!("{command} {target} --listen 127.0.0.1:0"));
            command.stdin(fs::File::open(place.path("file")).unwrap());
            check(command.output().unwrap(), words);
        }
    }
    let mut both = place.rivelet("recv --out - --address-file /dev/stdout --listen 127.0.0.1:0");
    check(both.output().unwrap(), "lead to the same stream");
    let mut mounted = place.with_own_mounts(
        r#"mount --bind file file; exec "$@""#,
        "recv --out file --listen 127.0.0.1:0",
    );
    check(mounted.output().unwrap(), "it is a mount point");
}
