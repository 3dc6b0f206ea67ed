//! The secret that the command makes for its user.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::support::{Place, Server, assert_fails, json};

const SERVE: &str = "serve --listen 127.0.0.1:0";

#[test]
fn commands_that_start_at_once_agree_on_one_private_file() {
    let place = Place::new();
    let servers = Vec::from_iter((0..6).map(|number| {
        let arguments = format!("{SERVE} --address-file {number}");
        Server::start(&mut place.rivelet(&arguments))
    }));
    for number in 0..servers.len() {
        let deadline = std::time::Instant::now() + crate::support::PATIENCE;
        while !place.path(&number.to_string()).exists() {
            assert!(std::time::Instant::now() < deadline, "it never listened");
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        json(
            place
                .rivelet(&format!("ping @{number} --count 1 --json"))
                .output()
                .unwrap(),
        );
    }
    let (file, mode) = (place.own_secret(), |path| {
        fs::metadata(path).unwrap().permissions().mode()
    });
    assert_eq!(
        [mode(&*file) & 0o777, mode(file.parent().unwrap()) & 0o777],
        [0o600, 0o700]
    );
    assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
    assert_eq!(fs::read(&file).unwrap().len(), 65);
}

#[test]
fn another_user_cannot_supply_the_file_that_recv_stores() {
    let (place, other) = (Place::new(), Place::new());
    let receiver = place.listen(&mut place.rivelet("recv --out copy --json"));
    let send = |from: &Place, text| {
        fs::write(from.path("original"), text).unwrap();
        let address = format!("@{}", place.path("address").display());
        from.rivelet("send original --json")
            .arg(address)
            .output()
            .unwrap()
    };
    let words = format!(
        "copy the listener's secret file to {:?}",
        other.own_secret()
    );
    assert_fails(send(&other, "theirs"), &words);

    // As it arrives through an editor on Windows.
    let secret = fs::read_to_string(place.own_secret()).unwrap();
    fs::write(other.own_secret(), format!("\u{feff}{}\r\n", secret.trim())).unwrap();
    json(send(&other, "shared"));
    let report: serde_json::Value = serde_json::from_slice(&receiver.output().stdout).unwrap();
    assert!(
        report["sender"].as_str().unwrap().starts_with("127.0.0.1:"),
        "{report}"
    );
    assert_eq!(fs::read(place.path("copy")).unwrap(), b"shared");
}

#[test]
fn file_that_others_can_read_is_refused() {
    let place = Place::new();
    let report = json(place.rivelet("doctor --json").output().unwrap());
    assert_eq!(
        report["default_secret_file"],
        place.own_secret().to_str().unwrap()
    );
    fs::set_permissions(place.own_secret(), Permissions::from_mode(0o640)).unwrap();
    assert_fails(
        place.rivelet(SERVE).output().unwrap(),
        "others can read or write the secret",
    );
    let report = json(place.rivelet("doctor --json").output().unwrap());
    assert!(
        report["advice"].to_string().contains("chmod 600"),
        "{report}"
    );
}

#[test]
fn what_is_no_file_of_the_users_own_is_refused() {
    let place = Place::new();
    fs::create_dir_all(place.own_secret()).unwrap();
    assert_fails(
        place.rivelet(SERVE).output().unwrap(),
        "is not a file of your own",
    );
}

#[test]
fn home_that_cannot_be_written_names_the_options() {
    let place = Place::new();
    let script = r#"mount -t tmpfs -o ro tmpfs "$HOME"; exec "$@""#;
    let output = place.with_own_mounts(script, SERVE).output().unwrap();
    assert_fails(
        output,
        "give --secret-file or RIVELET_SECRET, or let anyone in with --no-secret",
    );
}
