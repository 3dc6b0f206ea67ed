use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, fs, io};

use nix::libc::{ENOMEM, ENOSYS, EOPNOTSUPP};
use rdma_mummy_sys::{
    ibv_context, ibv_device_attr, ibv_device_cap_flags, ibv_gid_entry, ibv_port_attr,
    ibv_transport_type, ibv_wc_flags, ibv_wr_opcode,
};
use rivelet_core::fork::ParentOnly;
use rivelet_core::memlock;
use rivelet_core::sysfs::RdmaDevice;
use sideway::ibverbs::device::{
    DeviceInfo, DeviceList, GetDeviceListErrorKind, OpenDeviceErrorKind,
};
use sideway::ibverbs::device_context::DeviceContext;

use crate::error::in_range;
use crate::sys::{is_removal, zeroed};
use crate::{Error, GidEntry, Port, fork, partition};

/// Soft-RoCE's vendor number. It passes on the kernel's flag for an invalidation, which in
/// libibverbs means something else.
const SOFT_ROCE: u32 = 0xff_ffff;
const KERNEL_WITH_INVALIDATE: u32 = 1 << 2;
/// The maker of MANA, which grants any inline size and then ignores the flag on a send.
const MICROSOFT: u16 = 0x1414;

/// An open RDMA device. Clones are the same one.
#[derive(Clone)]
pub struct Device {
    name: String,
    ports: u8,
    _commands: Arc<ParentOnly<Commands>>,
    pub(crate) context: Arc<DeviceContext>,
}

/// The descriptor through which a device's objects are made and destroyed. A forked child that kept
/// it would destroy its parent's by dropping their copies.
struct Commands(Arc<DeviceContext>);

impl AsFd for Commands {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and owns the descriptor.
        unsafe { BorrowedFd::borrow_raw(self.0.context().as_ref().cmd_fd) }
    }
}

/// What a device can do. Ask, and do not assume: Soft-iWARP, for one, has no windows or atomics.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Its ports.
    pub ports: u8,
    /// The most queue pairs.
    pub max_queue_pairs: u32,
    /// The most work requests on one queue.
    pub max_queue_depth: u32,
    /// The most entries of a scatter list.
    pub max_scatter: u32,
    /// The most entries of a completion queue.
    pub max_completions: u32,
    /// The most registered regions.
    pub max_regions: u32,
    /// The most bytes in one region.
    pub max_region_size: u64,
    /// The most memory windows, which may be 0.
    pub max_windows: u32,
    /// The most shared receive queues, which may be 0.
    pub max_shared_queues: u32,
    /// The most reads and atomics that one queue pair can have under way.
    pub max_reads: u32,
    /// Whether it has compare-and-swap and fetch-and-add.
    pub has_atomics: bool,
    /// Whether it has the windows (type 2) that [`QueuePair::grant`](crate::QueuePair::grant) needs.
    /// Some devices claim them and cannot make one, which only [`Domain::limits`](crate::Domain::limits) knows.
    pub has_windows: bool,
    /// The most reads and atomics that a peer can have under way on one queue pair.
    pub max_served_reads: u32,
    /// Whether the target of a read must be open to the peer, as on an iWARP card.
    /// [`Domain::register_read_target`](crate::Domain::register_read_target) sees to that.
    pub needs_open_read_targets: bool,
    /// The flag of a completion that says that its message invalidated a key.
    pub(crate) invalidation_flag: u32,
    pub(crate) has_inline: bool,
    /// The opcode of a send with invalidate.
    pub(crate) invalidating_send: u32,
}

/// Whether a test has asked for a device without `feature`.
fn is_made_to_lack(feature: &str) -> bool {
    cfg!(feature = "__testing")
        && std::env::var("RIVELET_TEST_LACKS").is_ok_and(|list| list.contains(feature))
}

/// A card pins the rings of its queues, and says only `ENOMEM` if they pass the limit.
fn explain_shortage(cause: io::Error, memlock_limit: Option<u64>) -> io::Error {
    match (cause.raw_os_error(), memlock_limit) {
        (Some(ENOMEM), Some(limit)) => io::Error::new(
            cause.kind(),
            format!(
                "{cause}, perhaps since the locked-memory limit is {limit}; {}",
                memlock::ADVICE
            ),
        ),
        _ => cause,
    }
}

/// Never empty.
fn list() -> Result<DeviceList, Error> {
    match DeviceList::new().map_err(|error| error.0) {
        Ok(list) if !list.is_empty() => Ok(list),
        Ok(_) => Err(explain_absence()),
        Err(GetDeviceListErrorKind::Ibverbs(cause)) => Err(match cause.raw_os_error() {
            // This is the stubs' answer when they could not load the library.
            Some(EOPNOTSUPP) => Error::NoLibrary,
            Some(ENOSYS) => explain_absence(),
            _ => Error::os("list the RDMA devices", cause),
        }),
        Err(other) => Err(Error::os("list the RDMA devices", io::Error::other(other))),
    }
}

/// libibverbs passes over a device that it cannot use without saying why, but sysfs still shows it.
fn explain_absence() -> Error {
    let Some(device) = RdmaDevice::all().into_iter().next() else {
        return Error::NoDevice;
    };
    let name = device.name().to_owned();
    if fs::read_dir("/dev/infiniband").is_ok_and(|mut files| files.next().is_some()) {
        Error::NoProvider(name)
    } else {
        Error::NoDeviceFiles(name)
    }
}

impl Device {
    /// The names of the devices that this process can use.
    ///
    /// # Errors
    ///
    /// Having none is an error, which says what is missing: the library, a device, its files or its
    /// provider.
    pub fn names() -> Result<Vec<String>, Error> {
        Ok(list()?.iter().map(|device| device.name()).collect())
    }

    /// Opens every device. There is at least one.
    ///
    /// # Errors
    ///
    /// As [`Self::open`].
    pub fn open_all() -> Result<Vec<Self>, Error> {
        Self::names()?.iter().map(|name| Self::open(name)).collect()
    }

    /// Opens the device with this name, such as `mlx5_0`.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownDevice`], the system's refusal, or as [`Self::names`].
    pub fn open(name: &str) -> Result<Self, Error> {
        let list = list()?;
        let Some(device) = list.iter().find(|device| device.name() == name.trim()) else {
            return Err(Error::UnknownDevice {
                wanted: name.to_owned(),
                present: list.iter().map(|device| device.name()).collect(),
            });
        };
        fork::protect_registered_memory();
        let context = device.open().map_err(|error| {
            let cause = match error.0 {
                OpenDeviceErrorKind::Ibverbs(cause) => cause,
                other => io::Error::other(other),
            };
            Error::os(format!("open the RDMA device {}", device.name()), cause)
        })?;
        if is_made_to_lack("windows") {
            // SAFETY: nothing else has the context yet. Broadcom's provider leaves the call out just so.
            unsafe { context.context().as_mut() }.ops.alloc_mw = None;
        }
        let mut opened = Self {
            name: device.name(),
            ports: 0,
            _commands: Arc::new(ParentOnly::new(Commands(context.clone()))),
            context,
        };
        opened.ports = opened.attributes()?.phys_port_cnt;
        Ok(opened)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// C's handle, which is valid for as long as any clone of this lives.
    pub fn as_raw(&self) -> *mut ibv_context {
        // SAFETY: only the pointer is handed on. Using it is the caller's own `unsafe`.
        unsafe { self.context.context() }.as_ptr()
    }

    /// libibverbs' record of the device. One that is removed and added again gets another.
    pub(crate) fn identity(&self) -> usize {
        // SAFETY: the context is open.
        unsafe { (*self.as_raw()).device }.addr()
    }

    fn transport(&self) -> ibv_transport_type::Type {
        // SAFETY: the context is open, and keeps its device.
        unsafe { (*(*self.as_raw()).device).transport_type }
    }

    /// Fails unless its reliable queue pairs can [connect by address](crate::QueuePair::connect).
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] on iWARP, which needs the connection manager, and on EFA and usNIC.
    pub fn check_connectable(&self) -> Result<(), Error> {
        let lack = match self.transport() {
            ibv_transport_type::IBV_TRANSPORT_IB => return Ok(()),
            ibv_transport_type::IBV_TRANSPORT_IWARP => "way to connect but the connection manager",
            _ => "reliable queue pairs",
        };
        Err(Error::Unsupported(self.name.clone(), lack))
    }

    /// Turns a call's `errno`-style result into ours.
    pub(crate) fn check(&self, doing: &str, code: i32) -> Result<(), Error> {
        match code {
            0 => Ok(()),
            _ => Err(self.failure(doing, io::Error::from_raw_os_error(code))),
        }
    }

    /// Turns the result of a call that gives a handle, or sets `errno`, into ours.
    pub(crate) fn made<T>(&self, doing: &str, handle: *mut T) -> Result<NonNull<T>, Error> {
        NonNull::new(handle).ok_or_else(|| self.failure(doing, io::Error::last_os_error()))
    }

    #[cold]
    pub(crate) fn failure(&self, doing: &str, cause: io::Error) -> Error {
        if is_removal(&cause) || self.is_removed() {
            return Error::DeviceRemoved(self.name.clone());
        }
        let cause = explain_shortage(cause, memlock::limit());
        Error::os(format!("{doing} on {}", self.name), cause)
    }

    /// Whether it has gone. A software device goes on answering while its removal waits for it to be closed.
    pub fn is_removed(&self) -> bool {
        // SAFETY: the context is open, and keeps its device, whose path is a C string.
        let path = unsafe { CStr::from_ptr((*(*self.as_raw()).device).dev_path.as_ptr()) };
        // Listing the devices is slow.
        if rustix::fs::stat(path).is_ok() {
            return false;
        }
        match Self::names() {
            Ok(names) => !names.contains(&self.name),
            Err(error) => matches!(
                error,
                Error::NoDevice | Error::NoDeviceFiles(_) | Error::NoProvider(_)
            ),
        }
    }

    // These queries use the raw calls, because sideway's panic on a value that they do not know,
    // and on a device that has been removed.

    fn attributes(&self) -> Result<ibv_device_attr, Error> {
        let mut raw: ibv_device_attr = zeroed();
        // SAFETY: the context is open, and the call writes only the struct.
        self.check("read the limits", unsafe {
            rdma_mummy_sys::ibv_query_device(self.as_raw(), &mut raw)
        })?;
        Ok(raw)
    }

    fn check_present(&self) -> Result<(), Error> {
        match self.is_removed() {
            true => Err(Error::DeviceRemoved(self.name.clone())),
            false => Ok(()),
        }
    }

    /// What it can do.
    ///
    /// # Errors
    ///
    /// The device has been removed, or refuses the query.
    pub fn limits(&self) -> Result<Limits, Error> {
        self.check_present()?;
        let (raw, described) = (self.attributes()?, RdmaDevice::named(&self.name));
        let is_iwarp = self.transport() == ibv_transport_type::IBV_TRANSPORT_IWARP;
        let count = |value: i32| value.max(0) as u32;
        let bound_by_work = ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
            | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        Ok(Limits {
            ports: raw.phys_port_cnt,
            max_queue_pairs: count(raw.max_qp),
            max_queue_depth: count(raw.max_qp_wr),
            max_scatter: count(raw.max_sge),
            max_completions: count(raw.max_cqe),
            max_regions: count(raw.max_mr),
            max_region_size: raw.max_mr_size,
            max_windows: count(raw.max_mw),
            max_shared_queues: count(raw.max_srq),
            max_reads: count(raw.max_qp_init_rd_atom),
            has_atomics: raw.atomic_cap != 0,
            has_windows: raw.max_mw > 0 && raw.device_cap_flags & bound_by_work.0 != 0,
            max_served_reads: count(raw.max_qp_rd_atom),
            needs_open_read_targets: (is_iwarp && !described.is_software())
                || is_made_to_lack("closed_read_targets"),
            // Older kernels leave MANA's vendor out of `ibv_query_device`.
            has_inline: described.vendor() != Some(MICROSOFT) && !is_made_to_lack("inline"),
            invalidating_send: match is_made_to_lack("invalidate") {
                // No reliable queue pair takes this one. Broadcom's provider fails in the same way.
                true => ibv_wr_opcode::IBV_WR_TSO,
                false => ibv_wr_opcode::IBV_WR_SEND_WITH_INV,
            },
            invalidation_flag: ibv_wc_flags::IBV_WC_WITH_INV.0
                | if raw.vendor_id == SOFT_ROCE {
                    KERNEL_WITH_INVALIDATE
                } else {
                    0
                },
        })
    }

    /// Its ports as they are now.
    ///
    /// # Errors
    ///
    /// As [`Self::limits`].
    pub fn ports(&self) -> Result<Vec<Port>, Error> {
        self.check_present()?;
        let attributes = (1..=self.ports)
            .map(|number| self.port_attributes(number))
            .collect::<Result<Vec<_>, _>>()?;
        let table = self.gid_table(
            attributes
                .iter()
                .map(|port| port.gid_tbl_len.max(0) as usize)
                .sum(),
        )?;
        let port = |(number, raw)| {
            Port::from_raw(
                &self.name,
                number,
                raw,
                table
                    .iter()
                    .filter(|entry| entry.port == number)
                    .cloned()
                    .collect(),
            )
        };
        Ok((1..=u8::MAX).zip(&attributes).map(port).collect())
    }

    /// One port as it is now. Numbers start at 1.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] if it has no such port, or as [`Self::limits`].
    pub fn port(&self, number: u8) -> Result<Port, Error> {
        let mut ports = self.ports()?;
        let number: usize = in_range("port", number.into(), 1, ports.len() as u32)?;
        Ok(ports.swap_remove(number - 1))
    }

    fn port_attributes(&self, number: u8) -> Result<ibv_port_attr, Error> {
        let mut raw: ibv_port_attr = zeroed();
        // SAFETY: the context is open, and the call writes only the struct.
        self.check("read a port", unsafe {
            rdma_mummy_sys::ibv_query_port(self.as_raw(), number, &mut raw)
        })?;
        Ok(raw)
    }

    /// A port's partition keys, in the order of their indexes. Each is read only when it is asked for.
    pub(crate) fn partition_keys(&self, port: &Port) -> impl Iterator<Item = Result<u16, Error>> {
        (0..port.partition_keys).map(|index| {
            let mut key = 0;
            // SAFETY: the context is open, and the call writes only the key.
            let code = unsafe {
                rdma_mummy_sys::ibv_query_pkey(self.as_raw(), port.number, index.into(), &mut key)
            };
            match code {
                0 => Ok(u16::from_be(key)),
                _ => Err(self.failure("read a partition key", io::Error::last_os_error())),
            }
        })
    }

    /// Whether the port is a full member of any partition. Two limited members cannot reach each other.
    ///
    /// # Errors
    ///
    /// As [`Self::limits`].
    pub fn is_full_member(&self, port: &Port) -> Result<bool, Error> {
        let index = partition::choose(self.partition_keys(port), None)?;
        let key = index.and_then(|index| self.partition_keys(port).nth(index.into()));
        Ok(key
            .transpose()?
            .is_some_and(|key| key & partition::FULL_MEMBER != 0))
    }

    fn gid_table(&self, capacity: usize) -> Result<Vec<GidEntry>, Error> {
        let mut raw = vec![zeroed::<ibv_gid_entry>(); capacity.max(1)];
        // SAFETY: the context is open, and the call writes at most the entries that it is told of.
        let count = unsafe {
            rdma_mummy_sys::ibv_query_gid_table(self.as_raw(), raw.as_mut_ptr(), raw.len(), 0)
        };
        self.check("read the GID table", -count.min(0) as i32)?;
        Ok(raw
            .iter()
            .take(count as usize)
            .map(GidEntry::from_raw)
            .filter(|entry| !entry.gid.is_zero())
            .collect())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lack_of_memory_names_the_limit_where_there_is_one() {
        let text =
            |code, limit| explain_shortage(io::Error::from_raw_os_error(code), limit).to_string();
        assert!(text(ENOMEM, Some(65_536)).contains("limit is 65536; raise it"));
        assert!(
            !text(ENOMEM, None).contains("ulimit") && !text(ENOSYS, Some(1)).contains("ulimit")
        );
    }
}
