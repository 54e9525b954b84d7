//! A file on disk that is, or is to be, a SOPS file. Only ciphertext is ever written.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Component, Path, PathBuf};

use zeroize::Zeroizing;

use super::{cannot, find_keys, read};
use kedge_base::problem::Problem;
use kedge_base::yaml::{self, Node, Scalar};
use kedge_sops::{Creation, Draft, Keys};
use kedge_sys::clock::Clock;

const CONFIG: &str = ".sops.yaml";

pub struct SecretFile {
    /// As the user wrote it.
    pub name: String,
    path: PathBuf,
}

impl SecretFile {
    pub fn new(site: &Path, name: &Path) -> Result<Self, Problem> {
        let mut path = site
            .canonicalize()
            .map_err(|error| cannot("read", site, error))?;
        for part in name.components() {
            if part == Component::ParentDir {
                path.pop();
            } else {
                path.push(part);
            }
        }
        Ok(Self {
            name: name.display().to_string(),
            path,
        })
    }

    /// The first of these stems that has a file, with either of YAML's extensions; or else a new
    /// one.
    pub fn usual(site: &Path, stems: &[&str]) -> Result<Self, Problem> {
        let names = stems
            .iter()
            .flat_map(|stem| ["yaml", "yml"].map(|ending| format!("{stem}.{ending}")));
        let mut files = names
            .map(|name| Self::new(site, name.as_ref()))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(files.swap_remove(files.iter().position(Self::exists).unwrap_or(0)))
    }

    /// Where the cluster's file says that its Talos bundle is, or else the usual place.
    pub fn bundle_of(site: &Path, cluster: &str) -> Result<Self, Problem> {
        if cluster.is_empty()
            || !cluster
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        {
            let problem = Problem::new(format!(
                "`{}` is not a cluster's name",
                cluster.escape_debug()
            ));
            return Err(problem.hint(
                "use the NAME of clusters/NAME.yaml: lower-case letters, digits and hyphens",
            ));
        }
        let spec = Self::usual(
            site,
            &[
                &format!("clusters/{cluster}"),
                &format!("clusters/{cluster}.sops"),
            ],
        )?;
        let documents = if spec.exists() {
            spec.documents(&find_keys()?)?
        } else {
            Vec::new()
        };
        let named = documents
            .first()
            .and_then(|document| document.at(&["talos", "secrets"]));
        let Some(named) = named.filter(|named| !named.is_null()) else {
            return Self::usual(site, &[&format!("secrets/{cluster}.sops")]);
        };
        let inside = |path: &&Path| {
            path.components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        };
        let outside = || {
            Problem::new("`talos.secrets` must be a path inside the site")
                .in_file(&spec.name)
                .at_line(named.line)
        };
        Self::new(
            site,
            named
                .as_text()
                .map(Path::new)
                .filter(inside)
                .ok_or_else(outside)?,
        )
    }

    /// Whether or not it is encrypted.
    pub fn documents(&self, keys: &Keys) -> Result<Vec<Node>, Problem> {
        match self.read()? {
            bytes if kedge_sops::is_encrypted(&self.name, &bytes) => {
                kedge_sops::documents(&self.name, &bytes, keys)
            }
            _ => yaml::documents(&self.plain_text(keys)?)
                .map_err(|problem| problem.in_file(&self.name)),
        }
    }

    pub fn plain_text(&self, keys: &Keys) -> Result<Zeroizing<String>, Problem> {
        let bytes = Zeroizing::new(self.read()?);
        let plain = if kedge_sops::is_encrypted(&self.name, &bytes) {
            kedge_sops::plain_bytes(&self.name, &bytes, keys)?
        } else {
            bytes
        };
        Ok(yaml::text(&plain)
            .map_err(|problem| problem.in_file(&self.name))?
            .to_owned()
            .into())
    }

    pub fn exists(&self) -> bool {
        self.path.symlink_metadata().is_ok()
    }

    pub fn read(&self) -> Result<Vec<u8>, Problem> {
        let mut bytes = Vec::new();
        let read = File::open(&self.path).and_then(|file| {
            file.take(kedge_sops::MAX_FILE_BYTES as u64 + 1)
                .read_to_end(&mut bytes)
        });
        read.map_err(|error| cannot("read", self.name.as_ref(), error))?;
        if bytes.len() > kedge_sops::MAX_FILE_BYTES {
            let limit = kedge_sops::MAX_FILE_BYTES >> 20;
            return Err(
                Problem::new(format!("is larger than the limit of {limit} MiB"))
                    .in_file(&self.name),
            );
        }
        Ok(bytes)
    }

    /// Sets the value at `keys`, making the file if there is none. Says whether a value was
    /// replaced.
    pub fn set(&self, keys: &[&str], value: Scalar, may_replace: bool) -> Result<bool, Problem> {
        let _lock = self.lock()?;
        let exists = self.exists();
        let mut draft = if exists {
            kedge_sops::edit(&self.name, &self.read()?, &find_keys()?)?
        } else {
            kedge_sops::create(&self.name, &[], &self.creation()?)?
        };
        let replaced = draft
            .set(keys, value)
            .map_err(|problem| problem.in_file(&self.name))?;
        if replaced && !may_replace {
            let problem = Problem::new(format!("already has a value for `{}`", keys.join(".")))
                .in_file(&self.name);
            return Err(problem.hint("give --replace to overwrite it"));
        }
        self.write(draft, |_| false, exists)?;
        Ok(replaced)
    }

    /// Never overwrites. `is_public` names the values that `.sops.yaml` may leave unencrypted.
    pub fn create(
        &self,
        document: impl FnOnce() -> Node,
        is_public: fn(&str) -> bool,
    ) -> Result<(), Problem> {
        let creation = self.creation()?;
        self.write(
            kedge_sops::create(&self.name, &[document()], &creation)?,
            is_public,
            false,
        )
    }

    /// Two commands that change one file must take turns, or one's value would be lost.
    fn lock(&self) -> Result<File, Problem> {
        let lock = || {
            fs::create_dir_all(folder(&self.path))?;
            let folder = File::open(folder(&self.target()))?;
            folder.lock().map(|()| folder)
        };
        lock().map_err(|error| cannot("written", self.name.as_ref(), error))
    }

    /// A link is written through, not replaced.
    fn target(&self) -> PathBuf {
        self.path
            .canonicalize()
            .unwrap_or_else(|_| self.path.clone())
    }

    /// By the nearest `.sops.yaml` above the file, if there is one.
    pub fn rule(&self) -> Result<Option<Creation>, Problem> {
        let Some(base) = self
            .path
            .ancestors()
            .skip(1)
            .find(|folder| folder.join(CONFIG).is_file())
        else {
            return Ok(None);
        };
        let config = base.join(CONFIG);
        let relative = self.path.strip_prefix(base).unwrap_or(&self.path);
        let creation = Creation::from_config(&read(&config)?, &relative.to_string_lossy());
        creation
            .map(Some)
            .map_err(|error| error.in_file(config.display()))
    }

    fn creation(&self) -> Result<Creation, Problem> {
        self.rule()?.ok_or_else(|| {
            Problem::new(format!("is new, and no {CONFIG} says whom to encrypt it to"))
                .in_file(&self.name)
                .hint(format!("write `creation_rules: [{{age: YOUR_PUBLIC_KEY}}]` in {CONFIG} at the root of the site"))
        })
    }

    fn write(
        &self,
        draft: Draft,
        is_public: fn(&str) -> bool,
        replace: bool,
    ) -> Result<(), Problem> {
        let text = draft
            .seal_all_but(is_public, Clock::System.now())
            .map_err(|problem| problem.in_file(&self.name))?;
        write_atomically(&self.target(), &text, replace).map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Problem::new("exists already").in_file(&self.name),
            _ => cannot("written", self.name.as_ref(), error),
        })
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn write_atomically(path: &Path, text: &str, replace: bool) -> io::Result<()> {
    fs::create_dir_all(folder(path))?;
    let mut file = tempfile::NamedTempFile::new_in(folder(path))?;
    file.write_all(text.as_bytes())?;
    if replace {
        file.as_file()
            .set_permissions(path.metadata()?.permissions())?;
    }
    file.as_file().sync_all()?;
    if replace {
        file.persist(path)?
    } else {
        file.persist_noclobber(path)?
    };
    File::open(folder(path))?.sync_all()
}
