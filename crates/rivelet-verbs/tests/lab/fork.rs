//! What a forked child gets of registered memory.

mod only_in_lab {
    use std::process::Command;

    use rivelet_verbs::{Domain, Region};

    use crate::fixture::{device, run_again};

    /// Whether the kernel would leave the page at `address` out of a child.
    fn is_left_out(address: u64) -> bool {
        let is_its_mapping = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).ok());
            Some((start?..end?).contains(&address))
        };
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let mut lines = (maps.lines()).skip_while(|it| is_its_mapping(it) != Some(true));
        let flags = lines.find_map(|it| it.strip_prefix("VmFlags:")).unwrap();
        flags.split(' ').any(|it| it == "dc")
    }

    #[test]
    fn registered_pages_are_left_out_only_where_the_kernel_would_share_them() {
        const EXPECTED: &str = "RIVELET_TEST_LEFT_OUT";
        if let Ok(expected) = std::env::var(EXPECTED) {
            let domain = Domain::new(&device()).unwrap();
            let registered = domain.register(Region::zeroed(1 << 20)).unwrap();
            let address = registered.bytes().unwrap().as_ptr().addr() as u64;
            assert_eq!(is_left_out(address).to_string(), expected);
            let _memory = registered.into_memory();
            return assert!(!is_left_out(address));
        }

        let old_release = "setarch --uname-2.6";
        // Without netlink, libibverbs cannot hear that the kernel copies pinned pages.
        let no_answer = "strace -f -e trace=socket -e inject=socket:error=EPROTONOSUPPORT";
        let both = format!("{old_release} {no_answer}");
        for (disguise, expected) in [(old_release, false), (no_answer, false), (&both, true)] {
            run_again(
                Command::new("env")
                    .args(disguise.split(' '))
                    .arg(std::env::current_exe().unwrap())
                    .env(EXPECTED, expected.to_string()),
            );
        }
    }
}
