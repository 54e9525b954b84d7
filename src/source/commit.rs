//! Commits made by kedge itself, for the sample site.

use std::path::Path;

use git2::{IndexAddOption, Repository, RepositoryInitOptions, Signature};

use super::cannot;
use crate::problem::Problem;

/// Commits `dir` as it is on disk, making it a repository on branch `main` first if it is none. Gives the commit's id.
pub fn commit_all(dir: &Path, message: &str) -> Result<String, Problem> {
    commit(dir, message).map_err(|error| cannot("committed", dir, error.message()))
}

fn commit(dir: &Path, message: &str) -> Result<String, git2::Error> {
    let repository = if dir.join(".git").exists() {
        Repository::open(dir)?
    } else {
        Repository::init_opts(dir, RepositoryInitOptions::new().initial_head("main").external_template(false))?
    };
    let mut index = repository.index()?;
    index.add_all(["*"], IndexAddOption::DEFAULT, None)?;
    index.write()?;
    let tree = repository.find_tree(index.write_tree()?)?;
    let parent = repository.head().ok().map(|head| head.peel_to_commit()).transpose()?;
    let author = Signature::now("kedge", "kedge@localhost")?;
    Ok(repository.commit(Some("HEAD"), &author, &author, message, &tree, &Vec::from_iter(&parent))?.to_string())
}
