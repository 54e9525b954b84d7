//! A stored snapshot is etcd's own, compressed with gzip and encrypted with age. gzip's comment has
//! the fingerprint of the cluster's secrets, which no renaming changes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use flate2::{Compression, GzBuilder};
use futures::stream::{BoxStream, StreamExt};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use super::contents::{self, Contents, Tree};
use super::{BATCH, OnProgress, blocking, cannot_read};
use kedge_base::problem::Problem;
use kedge_model::Cluster;
use kedge_sops::{Encrypting, Keys};

const AGE: &[u8] = b"age-encryption.org/";
const GZIP: &[u8] = &[0x1f, 0x8b];
const HASH: usize = 32;

/// etcd ends a snapshot with the SHA-256 of what came before.
#[derive(Default)]
struct Checksum {
    hasher: Sha256,
    /// The last bytes so far, which may turn out to be the hash.
    tail: Vec<u8>,
    bytes: u64,
}

impl Checksum {
    fn update(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        let (early, late) = bytes.split_at(bytes.len().saturating_sub(HASH));
        let settled = (self.tail.len() + late.len()).saturating_sub(HASH);
        self.hasher.update(self.tail.drain(..settled));
        self.hasher.update(early);
        self.tail.extend(late);
    }

    fn finish(self) -> io::Result<u64> {
        if self.bytes > HASH as u64 && self.hasher.finalize()[..] == self.tail[..] {
            return Ok(self.bytes);
        }
        let why = "it is cut short, or its checksum is wrong";
        Err(io::Error::new(io::ErrorKind::InvalidData, why))
    }
}

pub(super) struct Sealer<W: Write> {
    checksum: Checksum,
    out: GzEncoder<Encrypting<W>>,
}

impl<W: Write> Sealer<W> {
    pub fn new(recipients: &[String], fingerprint: &str, out: W) -> Result<Self, Problem> {
        let out = kedge_sops::encrypting(recipients, out)?;
        Ok(Self {
            checksum: Checksum::default(),
            out: GzBuilder::new()
                .comment(fingerprint)
                .write(out, Compression::fast()),
        })
    }

    pub fn write(&mut self, plain: &[u8]) -> io::Result<()> {
        self.checksum.update(plain);
        self.out.write_all(plain)
    }

    pub fn finish(self) -> io::Result<W> {
        self.checksum.finish()?;
        self.out.finish()?.finish()
    }
}

#[derive(Debug)]
pub enum OpenError {
    Damaged(Problem),
    /// It may be whole: the key is missing, or the file or S3 cannot be read.
    Unread(Problem),
}

impl From<OpenError> for Problem {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Damaged(problem) | OpenError::Unread(problem) => problem,
        }
    }
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(_) => Self::Unread(cannot_read(error)),
            None => Self::Damaged(Problem::new(format!("the snapshot is damaged: {error}"))),
        }
    }
}

/// An open file that has been read to its end, and is whole. Whatever happens to its name, it stays
/// the same bytes.
pub struct Verified {
    file: Arc<File>,
    keys: Arc<Keys>,
    /// Of the plain snapshot.
    pub bytes: u64,
    /// None for one that this kedge has not written.
    fingerprint: Option<String>,
}

/// A snapshot that may be restored into its cluster.
pub struct Recovery {
    verified: Verified,
    pub contents: Option<Contents>,
}

/// Reads a shared file from its own position.
struct ReadAt(Arc<File>, u64);

impl Read for ReadAt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read_at(buffer, self.1)?;
        self.1 += count as u64;
        Ok(count)
    }
}

type Plain = Box<dyn Read + Send>;

impl Verified {
    /// Also takes a snapshot that is not compressed, or is as talosctl saves it.
    pub async fn open(
        file: File,
        keys: Arc<Keys>,
        on_progress: OnProgress<'_>,
    ) -> Result<Self, OpenError> {
        let mut opened = Self {
            file: Arc::new(file),
            keys,
            bytes: 0,
            fingerprint: None,
        };
        let (plain, fingerprint) = opened.plain()?;
        let mut checksum = Checksum::default();
        let mut batches = batches(plain);
        while let Some(batch) = batches.next().await.transpose()? {
            checksum.update(&batch);
            on_progress(batch.len() as u64);
        }
        opened.bytes = checksum.finish()?;
        opened.fingerprint = fingerprint;
        Ok(opened)
    }

    fn plain(&self) -> Result<(Plain, Option<String>), OpenError> {
        let mut stored = BufReader::new(ReadAt(self.file.clone(), 0));
        let decrypted: Plain = if stored.fill_buf()?.starts_with(AGE) {
            Box::new(self.keys.decrypt_stream(stored).map_err(|problem| {
                let problem = Problem::new(format!("the snapshot {}", problem.message));
                if problem.message.contains("any key") {
                    OpenError::Unread(problem)
                } else {
                    OpenError::Damaged(problem)
                }
            })?)
        } else {
            Box::new(stored)
        };
        let mut decrypted = BufReader::new(decrypted);
        if !decrypted.fill_buf()?.starts_with(GZIP) {
            return Ok((Box::new(decrypted), None));
        }
        let decoder = GzDecoder::new(decrypted);
        let comment = decoder.header().and_then(|header| header.comment());
        let fingerprint = comment.map(|it| String::from_utf8_lossy(it).into_owned());
        Ok((Box::new(ToTheEnd(decoder)), fingerprint))
    }

    /// Reads it twice more, since a page means nothing until the tree above it is known.
    pub async fn for_cluster(self, cluster: &Cluster) -> Result<Recovery, Problem> {
        let (first, second) = (self.plain()?.0, self.plain()?.0);
        let read = move || match Tree::of(first)? {
            Some(tree) => contents::read(&tree, second).map(Some),
            None => Ok(None),
        };
        let contents = blocking(read).await.map_err(OpenError::from)?;
        let is_foreign = match (&self.fingerprint, &contents) {
            (Some(fingerprint), _) => *fingerprint != cluster.bundle_fingerprint,
            (None, Some(contents)) => contents.has_another_ca(&cluster.bundle.kubernetes_ca()),
            (None, None) => false,
        };
        if is_foreign {
            let problem = Problem::new(format!(
                "the snapshot is of another cluster than `{}`",
                cluster.name
            ));
            return Err(problem.hint("it was made under another secrets bundle, without which its Secrets and certificates are of no use"));
        }
        Ok(Recovery {
            verified: self,
            contents,
        })
    }
}

impl Recovery {
    /// Of the plain snapshot.
    pub fn bytes(&self) -> u64 {
        self.verified.bytes
    }

    pub fn stream(&self) -> Result<BoxStream<'static, io::Result<Zeroizing<Vec<u8>>>>, Problem> {
        Ok(batches(self.verified.plain()?.0))
    }
}

/// gzip stops at its own end, and would leave age's last block unchecked.
struct ToTheEnd<R>(GzDecoder<R>);

impl<R: BufRead> Read for ToTheEnd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if count == 0 {
            io::copy(self.0.get_mut(), &mut io::sink())?;
        }
        Ok(count)
    }
}

fn batches(plain: Plain) -> BoxStream<'static, io::Result<Zeroizing<Vec<u8>>>> {
    let next = |mut plain: Plain| {
        blocking(move || {
            let mut batch = Zeroizing::new(Vec::with_capacity(BATCH));
            plain.by_ref().take(BATCH as u64).read_to_end(&mut batch)?;
            Ok((!batch.is_empty()).then_some((batch, plain)))
        })
    };
    futures::stream::try_unfold(plain, next).boxed()
}
