use crate::support::{Place, RIVELET};

#[test]
fn bash_completes_commands_and_flags() {
    let script = r#"
        source <("$0" completions BASH)
        offer() {
            COMP_WORDS=(rivelet "$@") COMP_CWORD=$#
            _rivelet rivelet "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[*]}"
        }
        offer doc
        offer serve --secret"#;
    let place = Place::new();
    let output = place.command("bash").args(["-c", script, RIVELET]).output();
    let offers = String::from_utf8(output.unwrap().stdout).unwrap();
    assert_eq!(offers, "doctor\n--secret-file\n");
}
