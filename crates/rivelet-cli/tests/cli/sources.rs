//! What `send` reads: files that change, and things that are no stored file.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::process::{Output, Stdio};

use crate::relay::Relay;
use crate::support::{Place, assert_fails, json};

/// Well over what is lent at once.
const LEN: u64 = 40 << 20;

/// Runs `change` once the start of the file has been read, and before its end can be. Returns the
/// sender's output and the receiver's.
fn send_while(place: &Place, change: impl FnOnce(&File)) -> [Output; 2] {
    let mut file = File::create(place.path("original")).unwrap();
    file.write_all(&vec![1; LEN as usize]).unwrap();
    let receiver = place.listen(&mut place.rivelet("recv --out copy --json"));
    let relay = Relay::new(place, 1 << 20);
    let arguments = format!("send original {} --transport tcp --json", relay.address);
    let sender = place.rivelet(&arguments).spawn().unwrap();
    relay.wait_for_pause();
    change(&file);
    drop(relay);
    [sender.wait_with_output().unwrap(), receiver.output()]
}

fn rewrite(file: &File) {
    for at in [0, LEN - 3] {
        file.write_all_at(b"new", at).unwrap();
    }
}

#[test]
fn file_that_changes_fails_both_sides_and_nothing_is_stored() {
    type Change = fn(&File);
    // Where timestamps are coarse, a rewrite shows only in the second reading.
    let changes: [(Change, _); 6] = [
        (|file| file.set_len(0).unwrap(), "shrank from 41943040 to 0"),
        (|file| file.set_len(LEN - 1).unwrap(), "shrank"),
        (|file| file.write_all_at(b"more", LEN).unwrap(), "grew"),
        (rewrite, "was "),
        (
            |file| {
                let modified = file.metadata().unwrap().modified().unwrap();
                rewrite(file);
                file.set_modified(modified).unwrap();
            },
            "was ",
        ),
        (
            |file| {
                file.set_len(0).unwrap();
                file.set_len(LEN).unwrap();
            },
            "",
        ),
    ];
    let place = Place::new();
    fs::write(place.path("copy"), "old").unwrap();
    for (change, how) in changes {
        let cause = format!("the file changed while it was being sent: \"original\" {how}");
        for output in send_while(&place, change) {
            assert_fails(output, &cause);
        }
        assert_eq!(place.names(), ["address", "copy", "original"]);
        assert_eq!(fs::read(place.path("copy")).unwrap(), b"old");
    }
}

#[test]
fn file_that_another_takes_the_name_of_arrives_as_it_was() {
    let place = Place::new();
    fs::write(place.path("newer"), "new").unwrap();
    let replace = |_: &File| fs::rename(place.path("newer"), place.path("original")).unwrap();
    for output in send_while(&place, replace) {
        assert_eq!(json(output)["bytes"], LEN);
    }
    assert!(fs::read(place.path("copy")).unwrap() == vec![1; LEN as usize]);
}

#[test]
fn pipes_and_the_kernels_files_are_sent_as_they_read() {
    let place = Place::new();
    // The first has no size and differs at each reading, and the second overstates its size.
    for (source, start) in [
        ("/proc/self/io", "rchar: "),
        ("/sys/devices/system/cpu/possible", "0"),
        ("/dev/stdin", "piped"),
    ] {
        let receiver = place.listen(&mut place.rivelet("recv --out copy --json"));
        let mut command = place.rivelet(&format!("send {source} @address --json"));
        let (pipe, mut feed) = std::io::pipe().unwrap();
        feed.write_all(b"piped").unwrap();
        drop(feed);
        json(command.stdin(Stdio::from(pipe)).output().unwrap());
        let copy = fs::read_to_string(place.path("copy")).unwrap();
        assert!(copy.starts_with(start), "{source}: {copy}");
        assert_eq!(json(receiver.output())["bytes"], copy.len());
    }
}
