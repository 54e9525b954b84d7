//! Repositories and commits made by kedge itself, for a new site and the sample one.

use std::path::Path;

use git2::{IndexAddOption, Repository, RepositoryInitOptions, Signature};

use super::cannot;
use kedge_base::problem::Problem;

/// Commits `dir` as it is on disk, making it a repository on branch `main` first if it is none.
/// Gives the commit's id.
pub fn commit_all(dir: &Path, message: &str) -> Result<String, Problem> {
    commit(dir, message).map_err(|error| cannot("committed", dir, error.message()))
}

fn commit(dir: &Path, message: &str) -> Result<String, git2::Error> {
    let repository = if dir.join(".git").exists() {
        Repository::open(dir)?
    } else {
        create(dir)?
    };
    let mut index = repository.index()?;
    index.add_all(["*"], IndexAddOption::DEFAULT, None)?;
    index.write()?;
    let tree = repository.find_tree(index.write_tree()?)?;
    let parent = repository
        .head()
        .ok()
        .map(|head| head.peel_to_commit())
        .transpose()?;
    let author = Signature::now("kedge", "kedge@localhost")?;
    Ok(repository
        .commit(
            Some("HEAD"),
            &author,
            &author,
            message,
            &tree,
            &Vec::from_iter(&parent),
        )?
        .to_string())
}

pub fn is_in_repository(dir: &Path) -> bool {
    Repository::discover(dir).is_ok()
}

pub fn ensure_repository(dir: &Path) -> Result<(), Problem> {
    if is_in_repository(dir) {
        Ok(())
    } else {
        create(dir)
            .map(drop)
            .map_err(|error| cannot("made a repository", dir, error.message()))
    }
}

fn create(dir: &Path) -> Result<Repository, git2::Error> {
    Repository::init_opts(
        dir,
        RepositoryInitOptions::new()
            .initial_head("main")
            .external_template(false),
    )
}
