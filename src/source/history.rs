//! What came before the commit that kedge works from: in the daemon's clone, and in a checkout.

use std::path::{Path, PathBuf};

use futures::future::BoxFuture;
use git2::{Oid, Repository};

use super::Source;
use crate::lease::History;
use kedge_base::problem::Problem;

pub struct CloneHistory {
    pub(super) source: Source,
    pub(super) commit: String,
}

impl History for CloneHistory {
    fn commit(&self) -> Option<&str> {
        Some(&self.commit)
    }

    fn branch(&self) -> Option<&str> {
        Some(&self.source.mirror.config.branch)
    }

    fn includes<'a>(&'a self, commit: &'a str) -> BoxFuture<'a, Result<bool, Problem>> {
        Box::pin(self.source.descends(&self.commit, commit))
    }
}

/// Edits that are not committed count as coming after its head.
pub struct CheckoutHistory {
    site: PathBuf,
    head: Option<String>,
}

impl CheckoutHistory {
    pub fn of(site: &Path) -> Self {
        let head = |repository: Repository| Some(repository.head().ok()?.target()?.to_string());
        Self {
            head: Repository::discover(site).ok().and_then(head),
            site: site.to_owned(),
        }
    }

    fn open(&self) -> Option<(Repository, Oid)> {
        let head = self.head.as_ref()?.parse().ok()?;
        Some((Repository::discover(&self.site).ok()?, head))
    }
}

impl History for CheckoutHistory {
    fn commit(&self) -> Option<&str> {
        self.head.as_deref()
    }

    fn includes<'a>(&'a self, commit: &'a str) -> BoxFuture<'a, Result<bool, Problem>> {
        let opened = self.open();
        let includes = opened.is_some_and(|(repository, head)| follows(&repository, head, commit));
        Box::pin(std::future::ready(Ok(includes)))
    }

    /// The newest commit that the daemons can fetch too. Any other would stop them.
    fn next_record(&self, recorded: Option<&str>, branch: Option<&str>) -> Option<String> {
        let (repository, head) = self.open()?;
        let published = published(&repository, branch)?;
        let shared = repository.merge_base(head, published).ok()?;
        recorded
            .is_none_or(|recorded| follows(&repository, shared, recorded))
            .then(|| shared.to_string())
    }
}

fn follows(repository: &Repository, newer: Oid, older: &str) -> bool {
    older.parse().is_ok_and(|older: Oid| {
        newer == older || repository.graph_descendant_of(newer, older) == Ok(true)
    })
}

/// The head of the daemons' branch, or of the default one, at the checkout's remote. The branch
/// that is checked out may be squashed later. A repository with no remote is its own upstream.
fn published(repository: &Repository, branch: Option<&str>) -> Option<Oid> {
    let tracked = || {
        let head = repository.head().ok()?;
        let name = String::from_utf8_lossy(head.name_bytes()).into_owned();
        let remote = repository.branch_upstream_remote(&name).ok()?;
        Some(String::from_utf8_lossy(&remote).into_owned())
    };
    let folder = if repository.remotes().ok()?.is_empty() {
        "refs/heads".to_owned()
    } else {
        format!("refs/remotes/{}", tracked().unwrap_or("origin".into()))
    };
    let names = branch.map_or(vec!["HEAD", "main"], |branch| vec![branch]);
    names
        .into_iter()
        .find_map(|name| repository.refname_to_id(&format!("{folder}/{name}")).ok())
}
