//! The Git repository around a working tree.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use git2::Repository;

use super::{cannot, mirror, one_line};
use kedge_base::problem::Problem;
use kedge_model::Tree;
use kedge_spec::renovate;

pub struct Checkout {
    /// The site's own directory, if that is in no repository.
    pub root: PathBuf,
    /// From the root to the site: nothing, or a path that ends in `/`.
    pub folder: String,
}

impl Checkout {
    pub fn around(site: &Path) -> Result<Self, Problem> {
        let site = site
            .canonicalize()
            .map_err(|error| cannot("read", site, error))?;
        let root = Repository::discover(&site)
            .ok()
            .and_then(|repository| repository.workdir()?.canonicalize().ok());
        let root = root
            .filter(|root| site.starts_with(root))
            .unwrap_or_else(|| site.clone());
        let folder = site
            .iter()
            .skip(root.iter().count())
            .map(|part| format!("{}/", part.to_string_lossy()))
            .collect();
        Ok(Self { root, folder })
    }

    pub fn renovate_config(&self) -> Result<Option<renovate::Existing>, Problem> {
        let read = |path| match std::fs::read(self.root.join(path)) {
            Ok(content) => Some(renovate::Existing { path, content })
                .filter(renovate::Existing::is_config)
                .map(Ok),
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                None
            }
            Err(error) => Some(Err(cannot("read", Path::new(path), error))),
        };
        renovate::FILES.into_iter().find_map(read).transpose()
    }

    /// Warns of each of the site's files that a clone would lack.
    pub fn ignored<'a>(&self, files: impl IntoIterator<Item = &'a String>) -> Vec<Problem> {
        let Ok(repository) = Repository::open(&self.root) else {
            return Vec::new();
        };
        let index = repository.index().ok();
        let is_left_out = |file: &&String| {
            let path = PathBuf::from(format!("{}{file}", self.folder));
            repository.is_path_ignored(&path) == Ok(true)
                && index
                    .as_ref()
                    .is_none_or(|it| it.get_path(&path, 0).is_none())
        };
        let warning =
            |file| Problem::new("Git ignores this file, so the daemon will lack it").in_file(file);
        files
            .into_iter()
            .filter(is_left_out)
            .map(|file| warning(file).hint("add it with `git add --force`"))
            .collect()
    }

    /// The site as it is in a revision. None if its folder is not there.
    pub fn site_at(&self, revision: &str) -> Result<Option<Tree>, Problem> {
        let unreadable = |cause: &str| {
            Problem::new(format!(
                "`{}` cannot be read: {}",
                one_line(revision),
                one_line(cause)
            ))
            .hint(
                "name a branch or commit of this repository; a shallow clone has to fetch it first",
            )
        };
        let repository =
            Repository::open(&self.root).map_err(|error| unreadable(error.message()))?;
        let root = repository
            .revparse_single(revision)
            .and_then(|object| object.peel_to_tree());
        let root = root.map_err(|error| unreadable(error.message()))?;
        let site = match self.folder.trim_end_matches('/') {
            "" => Some(root.id()),
            folder => root.get_path(folder.as_ref()).ok().map(|entry| entry.id()),
        };
        let files = site.map(|site| mirror::files(&repository, site));
        files
            .transpose()
            .map_err(|failure| failure.explain(|cause| unreadable(&cause)))
    }
}
