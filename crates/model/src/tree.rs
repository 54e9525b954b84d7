use std::collections::BTreeMap;

use bytes::Bytes;

use kedge_base::problem::Problem;

/// The files of one commit, or of a working tree at one instant, by `/`-separated path from the
/// root.
///
/// A file that could not be taken in (too large, unreadable, a link that leaves the root) is listed
/// with the reason, so that it matters only if the site refers to it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tree {
    pub files: BTreeMap<String, Result<Bytes, Problem>>,
}

impl Tree {
    pub fn insert(&mut self, path: impl Into<String>, content: impl Into<Bytes>) {
        self.files.insert(path.into(), Ok(content.into()));
    }
}
