//! The bare clone in the state directory. Everything here blocks.

use std::fmt::Display;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use git2::{FileMode, ObjectType, Oid, Repository, RepositoryInitOptions};
use tokio_util::sync::CancellationToken;

use super::config::{Location, SourceConfig};
use super::files::Files;
use super::{FetchError, Revision, cannot, fetcher, one_line, signature, transport};
use kedge_base::problem::Problem;
use kedge_model::Tree;

const CLONE: &str = "source.git";
const SCRATCH_PREFIX: &str = "source.tmp-";
/// Each fetch adds a pack, and libgit2 never merges them.
const MAX_PACKS: usize = 50;

pub struct Mirror {
    pub config: SourceConfig,
    location: Location,
    state_dir: PathBuf,
    /// The kedge that fetches from a server.
    program: PathBuf,
    /// Held for writing while files of the clone are replaced.
    disk: RwLock<()>,
}

pub enum Failure {
    /// A new clone may fix it.
    Damage(git2::Error),
    /// The fault is this commit's own.
    Refused(Oid, Problem),
    Other(Problem),
}

impl From<git2::Error> for Failure {
    fn from(error: git2::Error) -> Self {
        Self::Damage(error)
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Other(problem)
    }
}

impl Failure {
    pub fn explain(self, damage: impl FnOnce(String) -> Problem) -> Problem {
        match self {
            Self::Damage(error) => damage(one_line(error.message())),
            Self::Refused(_, problem) | Self::Other(problem) => problem,
        }
    }
}

impl Mirror {
    pub fn new(config: SourceConfig, location: Location, state_dir: &Path, program: &Path) -> Self {
        Self {
            config,
            location,
            state_dir: state_dir.to_owned(),
            program: program.to_owned(),
            disk: RwLock::default(),
        }
    }

    pub fn cannot_fetch(&self, cause: impl Display) -> Problem {
        transport::cannot_fetch(&self.config, cause)
    }

    fn open(&self) -> Result<Repository, git2::Error> {
        Repository::open_bare(self.state_dir.join(CLONE))
    }

    pub fn fetch(&self, cancelled: &CancellationToken) -> Result<Revision, FetchError> {
        let update = || {
            let clone = self.open()?;
            let head = self.download(&clone, cancelled)?;
            if let Err(error) = self.repack(&clone) {
                tracing::debug!(%error, "cannot merge the clone's packs");
            }
            // Damage further back than the head must show here, where it can be fixed, and not in
            // `descends`.
            let clone = self.open()?;
            history(&clone, head)?.try_for_each(|id| id.map(drop))?;
            self.revision(&clone, head)
        };
        let outcome = match update() {
            Err(Failure::Damage(error)) if !cancelled.is_cancelled() => {
                self.clone_again(&error, cancelled)
            }
            outcome => outcome,
        };
        outcome.map_err(|failure| match failure {
            Failure::Refused(commit, problem) => FetchError {
                problem,
                commit: Some(commit.to_string()),
            },
            failure => failure.explain(|cause| self.cannot_fetch(cause)).into(),
        })
    }

    fn download(&self, clone: &Repository, cancelled: &CancellationToken) -> Result<Oid, Failure> {
        let head = match self.location {
            Location::Local(_) => transport::fetch(clone, &self.config, &self.location, cancelled),
            Location::Web | Location::Ssh { .. } => {
                fetcher::fetch(&self.program, clone, &self.config, cancelled)
            }
        }?;
        sync_packs(clone).map_err(|error| git2::Error::from_str(&error.to_string()))?;
        Ok(head)
    }

    /// The old clone stays until the new one is whole, since it may still hold the last good
    /// commit.
    fn clone_again(
        &self,
        damage: &git2::Error,
        cancelled: &CancellationToken,
    ) -> Result<Revision, Failure> {
        let unwritable = |error| cannot("written", &self.state_dir, error);
        fs::create_dir_all(&self.state_dir).map_err(unwritable)?;
        for entry in fs::read_dir(&self.state_dir).map_err(unwritable)?.flatten() {
            if entry
                .file_name()
                .to_string_lossy()
                .starts_with(SCRATCH_PREFIX)
            {
                fs::remove_dir_all(entry.path()).map_err(unwritable)?;
            }
        }
        let scratch = tempfile::TempDir::with_prefix_in(SCRATCH_PREFIX, &self.state_dir)
            .map_err(unwritable)?;
        let new = scratch.path().join("new");
        let path = self.state_dir.join(CLONE);
        let clone = Repository::init_opts(
            &new,
            RepositoryInitOptions::new()
                .bare(true)
                .external_template(false),
        )?;
        // Otherwise a redirect would take the token to another host.
        clone.config()?.set_bool("http.followRedirects", false)?;
        let head = self.download(&clone, cancelled)?;
        let replacing = self.disk.write().unwrap_or_else(PoisonError::into_inner);
        if path.exists() {
            tracing::warn!(
                cause = damage.message(),
                "the clone of the repository was damaged, and is made again"
            );
            fs::rename(&path, scratch.path().join("old")).map_err(unwritable)?;
        }
        fs::rename(new, &path).map_err(unwritable)?;
        // Without these, the clone cannot be opened.
        for part in ["HEAD", "config", "objects", ".", ".."] {
            sync(&path.join(part)).map_err(unwritable)?;
        }
        drop(replacing);
        self.revision(&self.open()?, head)
    }

    /// Keeps every object: the last good commit may be one that rewritten history left behind.
    fn repack(&self, clone: &Repository) -> Result<(), Box<dyn std::error::Error>> {
        let folder = clone.path().join("objects/pack");
        let old: Vec<PathBuf> = fs::read_dir(&folder)?
            .flatten()
            .map(|entry| entry.path())
            .collect();
        if old
            .iter()
            .filter(|path| path.extension() == Some("pack".as_ref()))
            .count()
            <= MAX_PACKS
        {
            return Ok(());
        }
        let _replacing = self.disk.write().unwrap_or_else(PoisonError::into_inner);
        let mut objects = Vec::new();
        clone.odb()?.foreach(|id| {
            objects.push(*id);
            true
        })?;
        let mut pack = clone.packbuilder()?;
        objects
            .into_iter()
            .try_for_each(|id| pack.insert_object(id, None))?;
        pack.write(&folder, 0)?;
        sync_packs(clone)?;
        let name = String::from_utf8_lossy(pack.name_bytes().ok_or("the new pack has no name")?)
            .into_owned();
        Ok(old
            .iter()
            .filter(|path| !path.to_string_lossy().contains(&name))
            .try_for_each(fs::remove_file)?)
    }

    pub fn at(&self, commit: &str) -> Result<Revision, Problem> {
        self.offline(commit, |clone, id| self.revision(clone, id))
    }

    pub fn descends(&self, newer: &str, older: &str) -> Result<bool, Problem> {
        let older = commit_id(older)?;
        self.offline(newer, |clone, newer| {
            // `older` itself need not be in the clone: one made after a rewrite never had it.
            Ok(history(clone, newer)?
                .find(|id| !matches!(id, Ok(id) if *id != older))
                .transpose()?
                .is_some())
        })
    }

    fn offline<T>(
        &self,
        commit: &str,
        read: impl FnOnce(&Repository, Oid) -> Result<T, Failure>,
    ) -> Result<T, Problem> {
        let id = commit_id(commit)?;
        let _reading = self.disk.read().unwrap_or_else(PoisonError::into_inner);
        let unreadable = |cause| {
            Problem::new(format!(
                "commit {id:.10} cannot be read from the local clone: {cause}"
            ))
        };
        self.open()
            .map_err(Failure::from)
            .and_then(|clone| read(&clone, id))
            .map_err(|failure| failure.explain(unreadable))
    }

    fn revision(&self, clone: &Repository, id: Oid) -> Result<Revision, Failure> {
        self.read_commit(clone, id)
            .map_err(|failure| match failure {
                Failure::Other(problem) => Failure::Refused(id, problem),
                failure => failure,
            })
    }

    fn read_commit(&self, clone: &Repository, id: Oid) -> Result<Revision, Failure> {
        let commit = clone.find_commit(id)?;
        if let Some(signers) = &self.config.allowed_signers {
            signature::check(clone, id, signers)?;
        }
        let folder = self.config.folder();
        let root = commit.tree()?;
        let site = match folder.as_str() {
            "" => root.id(),
            _ => match root.get_path(folder.as_ref()) {
                Ok(entry) if entry.kind() == Some(ObjectType::Tree) => entry.id(),
                Err(error) if error.class() != git2::ErrorClass::Tree => return Err(error.into()),
                _ => Err(
                    Problem::new(format!("commit {id:.10} has no folder {folder}"))
                        .hint("check `source.path`"),
                )?,
            },
        };
        let summary = one_line(&String::from_utf8_lossy(
            commit.summary_bytes().unwrap_or_default(),
        ));
        let parent = commit.parent_ids().next().map(|parent| parent.to_string());
        Ok(Revision {
            commit: id.to_string(),
            parent,
            summary,
            tree: files(clone, site)?.into(),
        })
    }
}

/// The last good commit must outlast a power cut, since Git may be down after one. libgit2 does not
/// sync what it fetches, even with `core.fsyncObjectFiles`.
fn sync_packs(clone: &Repository) -> io::Result<()> {
    let folder = clone.path().join("objects/pack");
    for entry in fs::read_dir(&folder)? {
        sync(&entry?.path())?;
    }
    sync(&folder)
}

fn sync(path: &Path) -> io::Result<()> {
    fs::File::open(path)?.sync_all()
}

fn commit_id(text: &str) -> Result<Oid, Problem> {
    match text.parse() {
        Ok(id) if text.len() == 40 => Ok(id),
        _ => Err(Problem::new(format!(
            "`{}` is not a full commit id",
            one_line(text)
        ))),
    }
}

fn history(clone: &Repository, head: Oid) -> Result<git2::Revwalk<'_>, git2::Error> {
    let mut history = clone.revwalk()?;
    history.push(head)?;
    Ok(history)
}

pub fn files(clone: &Repository, root: Oid) -> Result<Tree, Failure> {
    let objects = clone.odb()?;
    let mut files = Files::default();
    let mut folders = vec![(String::new(), root)];
    while let Some((folder, id)) = folders.pop() {
        for entry in &clone.find_tree(id)? {
            let path = files.enter(&folder, &String::from_utf8_lossy(entry.name_bytes()))?;
            match entry.kind() {
                Some(ObjectType::Tree) => folders.push((path, entry.id())),
                Some(ObjectType::Commit) => {
                    files.refuse(&path, "is a submodule, which kedge does not fetch")
                }
                _ if files.admits(&path, objects.read_header(entry.id())?.0 as u64)? => {
                    let blob = clone.find_blob(entry.id())?;
                    if entry.filemode() == i32::from(FileMode::Link) {
                        files.link(&path, &String::from_utf8_lossy(blob.content()));
                    } else if blob
                        .content()
                        .starts_with(b"version https://git-lfs.github.com/spec/")
                    {
                        files.refuse(&path, "is stored in Git LFS, which kedge does not fetch");
                    } else {
                        files.file(&path, blob.content().to_vec());
                    }
                }
                _ => {}
            }
        }
    }
    Ok(files.finish()?)
}
