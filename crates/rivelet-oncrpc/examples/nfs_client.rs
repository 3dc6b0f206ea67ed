//! Copies a local file to an NFSv3 server over RDMA, reads it back and compares.
//!
//! ```text
//! cargo run -p rivelet-oncrpc --features verbs --example nfs_client -- HOST EXPORT FILE
//! ```
//!
//! The export needs the `insecure` option, and must be writable by the owner of FILE.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nfs3_types::mount::{self, MOUNT_PROGRAM, dirpath, mountres3};
use nfs3_types::nfs3::{
    CREATE3args, CREATE3res, FSINFO3args, FSINFO3res, NFS_PROGRAM, Nfs3Option, Nfs3Result,
    READ3args, READ3res, WRITE3args, WRITE3res, createhow3, diropargs3, nfs_fh3, sattr3,
    stable_how,
};
use nfs3_types::portmap::{self, PMAP_PROG, mapping};
use nfs3_types::xdr_codec::{Opaque, Pack, Unpack};
use rivelet_oncrpc::future::Response;
use rivelet_oncrpc::{Auth, AuthSys, Builder, CallHeader, Request, Requester, Transport, nfs3};

/// A connection to one program.
struct Program {
    requester: Requester,
    header: CallHeader,
}

impl Program {
    fn connect(
        transport: Transport,
        host: &str,
        port: u32,
        (program, version): (u32, u32),
        user: &Auth,
    ) -> Result<Self> {
        let requester = Builder::new(transport)
            .connect(format!("{host}:{port}"))?
            .wait()?;
        Ok(Self {
            requester,
            header: CallHeader::new(program, version, 0).with_credential(user.clone()),
        })
    }

    fn start(&self, procedure: u32, arguments: &impl Pack) -> Result<Response> {
        let (mut header, mut call) = (self.header.clone(), Vec::new());
        header.procedure = procedure;
        header.encode(self.requester.next_xid(), &mut call)?;
        arguments.pack(&mut call)?;
        Ok(self.requester.call(nfs3::mark_call(Request::new(call))))
    }

    fn call<T: Unpack>(&self, procedure: u32, arguments: &impl Pack) -> Result<T> {
        finish(self.start(procedure, arguments)?)
    }
}

fn finish<T: Unpack>(response: Response) -> Result<T> {
    Ok(T::unpack(&mut response.wait()?.results()?)?.0)
}

fn ok<T, E>(result: Nfs3Result<T, E>) -> Result<T> {
    match result {
        Nfs3Result::Ok(value) => Ok(value),
        Nfs3Result::Err((status, _)) => bail!("the server says {status:?}"),
    }
}

/// Asks over TCP for the export's file handle, as RFC 8267 §5.1 has it.
fn mount(host: &str, export: &str, user: &Auth) -> Result<nfs_fh3> {
    let mapper = Program::connect(
        Transport::Tcp,
        host,
        portmap::PMAP_PORT.into(),
        (portmap::PROGRAM, portmap::VERSION),
        user,
    )?;
    let wanted = mapping {
        prog: mount::PROGRAM,
        vers: mount::VERSION,
        prot: portmap::IPPROTO_TCP,
        port: 0,
    };
    let port = mapper.call(PMAP_PROG::PMAPPROC_GETPORT as u32, &wanted)?;
    let mounter = Program::connect(
        Transport::Tcp,
        host,
        port,
        (mount::PROGRAM, mount::VERSION),
        user,
    )?;
    match mounter.call(
        MOUNT_PROGRAM::MOUNTPROC3_MNT as u32,
        &dirpath(Opaque::borrowed(export.as_bytes())),
    )? {
        mountres3::Ok(mounted) => Ok(nfs_fh3 {
            data: Opaque::owned(mounted.fhandle.0.into_owned()),
        }),
        mountres3::Err(status) => bail!("cannot mount {export}: {status:?}"),
    }
}

pub(crate) fn copy_and_compare(host: &str, export: &str, path: &Path) -> Result<usize> {
    let (bytes, owner) = std::fs::read(path)
        .and_then(|bytes| Ok((bytes, path.metadata()?)))
        .with_context(|| format!("cannot read {path:?}"))?;
    let user = Auth::Sys(AuthSys {
        uid: owner.uid(),
        gid: owner.gid(),
        ..AuthSys::default()
    });
    let dir = mount(host, export, &user)?;
    let nfs = Program::connect(
        Transport::Rdma,
        host,
        nfs3::RDMA_PORT.into(),
        (nfs3::PROGRAM, nfs3::VERSION),
        &user,
    )?;
    let limits = ok(nfs.call::<FSINFO3res>(
        NFS_PROGRAM::NFSPROC3_FSINFO as u32,
        &FSINFO3args {
            fsroot: dir.clone(),
        },
    )?)?;
    let piece = limits.wtmax.min(limits.rtmax).clamp(1, 1 << 20) as usize;

    let name = path
        .file_name()
        .context("FILE has no name")?
        .as_encoded_bytes()
        .into();
    // Guarded, so that a file which is already there is left alone.
    let how = createhow3::GUARDED(sattr3 {
        mode: Nfs3Option::Some(0o644),
        ..sattr3::default()
    });
    let created = ok(nfs.call::<CREATE3res>(
        NFS_PROGRAM::NFSPROC3_CREATE as u32,
        &CREATE3args {
            where_: diropargs3 { dir, name },
            how,
        },
    )?)?;
    let Nfs3Option::Some(file) = created.obj else {
        bail!("the server gave no handle for the new file")
    };

    // All calls are started at once, and those without credit wait their turn. An empty file gets one of each.
    let pieces = Vec::from_iter(
        (0..bytes.len().max(1))
            .step_by(piece)
            .map(|at| (at as u64, &bytes[at..bytes.len().min(at + piece)])),
    );
    let write = |&(offset, data): &(u64, &[u8])| {
        let (file, count, stable) = (file.clone(), data.len() as u32, stable_how::FILE_SYNC);
        nfs.start(
            NFS_PROGRAM::NFSPROC3_WRITE as u32,
            &WRITE3args {
                file,
                offset,
                count,
                stable,
                data: Opaque::borrowed(data),
            },
        )
    };
    for (response, (offset, data)) in pieces
        .iter()
        .map(write)
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .zip(&pieces)
    {
        ensure!(
            ok(finish::<WRITE3res>(response)?)?.count as usize == data.len(),
            "the write at {offset} was cut short"
        );
    }
    let read = |&(offset, _): &(u64, &[u8])| {
        nfs.start(
            NFS_PROGRAM::NFSPROC3_READ as u32,
            &READ3args {
                file: file.clone(),
                offset,
                count: piece as u32,
            },
        )
    };
    for (response, (offset, data)) in pieces
        .iter()
        .map(read)
        .collect::<Result<Vec<_>>>()?
        .into_iter()
        .zip(&pieces)
    {
        ensure!(
            *ok(finish::<READ3res>(response)?)?.data.0 == **data,
            "other bytes came back at {offset}"
        );
    }
    Ok(bytes.len())
}

#[expect(clippy::print_stdout, reason = "it is a command")]
fn main() -> Result<()> {
    let [host, export, file] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        bail!("usage: nfs_client HOST EXPORT FILE")
    };
    println!(
        "{} bytes were written and read back",
        copy_and_compare(host, export, file.as_ref())?
    );
    Ok(())
}
