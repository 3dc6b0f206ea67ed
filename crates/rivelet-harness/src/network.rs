//! Two hosts, each a network namespace, that are joined by rails: veth pairs with a subnet each.

use std::ffi::OsStr;
use std::fs;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::sandbox::{Hosts, tool};

/// One end of every rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    /// Where the process that connects runs.
    Dialler = 1,
    /// Where the process that accepts runs.
    Listener = 2,
}

impl Host {
    /// The dialler's and the listener's.
    pub const BOTH: [Self; 2] = [Self::Dialler, Self::Listener];

    /// Its address on a rail.
    pub fn address(self, rail: u8) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, rail, self as u8)
    }
}

/// The name of a rail's interface, on both hosts.
pub fn interface(rail: u8) -> String {
    format!("rail{rail}")
}

/// The two hosts and their rails, which last as long as the sandbox.
#[derive(Debug)]
pub struct Network {
    name: String,
    rails: u8,
}

impl Network {
    /// Makes a rail for each of `rates`, which are in Mbit/s each way.
    pub fn new(_: &Hosts, name: &str, rates: &[u32]) -> Result<Self> {
        let network = Self {
            name: name.to_owned(),
            rails: rates.len().try_into().context("there are too many rails")?,
        };
        let [dialler, listener] = Host::BOTH.map(|host| network.namespace(host));
        for host in Host::BOTH {
            output(tool("ip").args(["netns", "add", &network.namespace(host)]))?;
            network.run(host, "ip link set lo up")?;
        }
        for (rail, rate) in (0..).zip(rates) {
            let name = interface(rail);
            let veth = format!(
                "link add {name} netns {dialler} type veth peer name {name} netns {listener}"
            );
            output(tool("ip").args(veth.split(' ')))?;
            for host in Host::BOTH {
                for line in [
                    format!("ip address add {}/24 dev {name}", host.address(rail)),
                    // The bucket holds two of the largest segments that offloading makes.
                    format!(
                        "tc qdisc add dev {name} root tbf rate {rate}mbit burst 128kb latency 5ms"
                    ),
                    format!("ip link set {name} up"),
                ] {
                    network.run(host, &line)?;
                }
            }
        }
        Ok(network)
    }

    /// How many rails there are.
    pub fn rails(&self) -> u8 {
        self.rails
    }

    fn namespace(&self, host: Host) -> String {
        format!("{}-{host:?}", self.name)
    }

    /// A command whose process becomes `program`, and sees the host's own `/sys`.
    pub fn command(&self, host: Host, program: impl AsRef<OsStr>) -> Command {
        let mut command = tool("ip");
        (command.args(["netns", "exec", &self.namespace(host)])).arg(program);
        command
    }

    /// Runs words that are separated by spaces, and returns what they print.
    pub fn run(&self, host: Host, line: &str) -> Result<String> {
        // `ip netns exec` would spend longer on mounting `/sys` than a brief fault lasts.
        let namespace = format!("--net=/run/netns/{}", self.namespace(host));
        output(tool("nsenter").arg(namespace).args(line.split(' ')))
    }

    /// Drops all that reaches `host` on a rail, ARP too, and tells neither side.
    pub fn drop_arrivals(&self, host: Host, rail: u8) -> Result<()> {
        let name = interface(rail);
        let hook = format!("type filter hook ingress device {name} priority 0; policy drop;");
        let script =
            format!("nft add table netdev {name}; add chain netdev {name} cut {{ {hook} }}");
        self.run(host, &script).map(drop)
    }

    /// Undoes [`Self::drop_arrivals`].
    pub fn admit_arrivals(&self, host: Host, rail: u8) -> Result<()> {
        let script = format!("nft delete table netdev {}", interface(rail));
        self.run(host, &script).map(drop)
    }

    /// Sets a host's interface up or down. The other host sees its carrier come or go.
    pub fn set_link(&self, host: Host, rail: u8, is_up: bool) -> Result<()> {
        let state = if is_up { "up" } else { "down" };
        let line = format!("ip link set {} {state}", interface(rail));
        self.run(host, &line).map(drop)
    }

    /// Aborts a host's TCP connections on a rail, which sends the other a reset. Returns how many there were.
    pub fn reset(&self, host: Host, rail: u8) -> Result<usize> {
        let filter = format!("state established src {}", host.address(rail));
        let killed = self.run(
            host,
            &format!("ss --kill --tcp --numeric --no-header {filter}"),
        )?;
        Ok(killed.lines().count())
    }

    /// The bytes that have crossed each rail, both ways, by the counters of the host that runs `process`.
    pub fn carried(&self, process: u32) -> Result<Vec<u64>> {
        let table = fs::read_to_string(format!("/proc/{process}/net/dev"))?;
        (0..self.rails)
            .map(|rail| bytes_of(&table, &interface(rail)).context("a rail has no counters"))
            .collect()
    }
}

/// A row of `/proc/net/dev` has eight counters for each direction, of which bytes are the first.
fn bytes_of(table: &str, interface: &str) -> Option<u64> {
    let mut rows = table.lines().filter_map(|line| line.split_once(':'));
    let (_, counters) = rows.find(|(name, _)| name.trim() == interface)?;
    let bytes = counters.split_whitespace().step_by(8);
    bytes.map(|count| count.parse::<u64>().ok()).sum()
}

fn output(command: &mut Command) -> Result<String> {
    let output = (command.stderr(Stdio::inherit()).output())
        .with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let arguments = Vec::from_iter(command.get_args()).join(OsStr::new(" "));
    ensure!(
        output.status.success(),
        "`{} {}` failed ({})",
        command.get_program().display(),
        arguments.display(),
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_of_both_directions_are_added() {
        let table = " face |bytes packets\n rail1: 700 5 0 0 0 0 0 0 42 3 0 0 0 0 0 0\n";
        assert_eq!(bytes_of(table, "rail1"), Some(742));
        assert_eq!(bytes_of(table, "rail0"), None);
    }
}
