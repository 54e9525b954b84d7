//! Gathers a `Tree` under the same limits and link rules, from a commit or from disk.

use std::collections::BTreeMap;

use bytes::Bytes;

use kedge_base::problem::Problem;
use kedge_model::Tree;

pub const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_TOTAL_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: usize = 50_000;
const MAX_PATH_BYTES: usize = 1024;
const MAX_LINK_HOPS: usize = 40;

#[derive(Default)]
pub struct Files {
    tree: Tree,
    links: BTreeMap<String, String>,
    entries: usize,
    bytes: u64,
}

impl Files {
    /// Counts one entry of a folder, and gives its path.
    pub fn enter(&mut self, folder: &str, name: &str) -> Result<String, Problem> {
        self.entries += 1;
        let path = if folder.is_empty() {
            name.to_owned()
        } else {
            format!("{folder}/{name}")
        };
        if self.entries > MAX_ENTRIES {
            return Err(too_large(format!(
                "more than {MAX_ENTRIES} files and folders"
            )));
        }
        if path.len() > MAX_PATH_BYTES {
            return Err(too_large(format!(
                "a path longer than {MAX_PATH_BYTES} bytes"
            )));
        }
        Ok(path)
    }

    /// Whether a file of this size is to be read. If not, it is listed with the reason.
    pub fn admits(&mut self, path: &str, size: u64) -> Result<bool, Problem> {
        if size > MAX_FILE_BYTES {
            self.refuse(
                path,
                format!("is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20),
            );
            return Ok(false);
        }
        self.bytes += size;
        if self.bytes > MAX_TOTAL_BYTES {
            return Err(too_large(format!(
                "more than {} MiB of files",
                MAX_TOTAL_BYTES >> 20
            )));
        }
        Ok(true)
    }

    pub fn file(&mut self, path: &str, content: impl Into<Bytes>) {
        self.tree.insert(path, content);
    }

    pub fn link(&mut self, path: &str, target: &str) {
        self.links.insert(path.into(), target.into());
    }

    pub fn refuse(&mut self, path: &str, reason: impl Into<String>) {
        self.tree
            .files
            .insert(path.into(), Err(Problem::new(reason).in_file(path)));
    }

    /// Links are resolved within the tree and never through the file system, so none can read
    /// outside the site.
    pub fn finish(mut self) -> Result<Tree, Problem> {
        let targets: Vec<_> = self
            .links
            .keys()
            .map(|link| (link.clone(), self.resolve(link)))
            .collect();
        let mut folders = Vec::new();
        for (link, target) in targets {
            match target.map(|target| (self.tree.files.get(&target).cloned(), target)) {
                Ok((Some(content), _)) => drop(self.tree.files.insert(link, content)),
                Ok((None, target)) => folders.push((
                    link,
                    if target.is_empty() {
                        target
                    } else {
                        target + "/"
                    },
                )),
                Err(reason) => self.refuse(&link, reason),
            }
        }
        let direct = self.tree.files.clone();
        for (link, prefix) in folders {
            let mut inside = direct
                .range(prefix.clone()..)
                .take_while(|(path, _)| path.starts_with(&prefix))
                .peekable();
            if inside.peek().is_none() {
                self.refuse(&link, "is a link to nothing");
            }
            for (path, content) in inside {
                let path = self.enter(&link, &path[prefix.len()..])?;
                self.tree.files.insert(path, content.clone());
            }
        }
        Ok(self.tree)
    }

    fn resolve(&self, link: &str) -> Result<String, &'static str> {
        const OUTSIDE: &str = "is a link that leaves the site";
        let mut done = Vec::new();
        let mut ahead = link.rsplit('/').collect::<Vec<_>>();
        let mut hops = 0;
        while let Some(part) = ahead.pop() {
            match part {
                "" | "." => continue,
                ".." => drop(done.pop().ok_or(OUTSIDE)?),
                _ => done.push(part),
            }
            if let Some(target) = self.links.get(&done.join("/")) {
                hops += 1;
                if target.starts_with('/') {
                    return Err(OUTSIDE);
                }
                if hops > MAX_LINK_HOPS || target.len() > MAX_PATH_BYTES {
                    return Err("is a link that loops or is too long");
                }
                done.pop();
                ahead.extend(target.rsplit('/'));
            }
        }
        Ok(done.join("/"))
    }
}

fn too_large(what: String) -> Problem {
    Problem::new(format!("the site has {what}"))
        .hint("keep it in a folder of its own, named by `source.path` or -C")
}
