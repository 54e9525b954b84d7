//! Tests against real programs and upstream data. A missing one fails the test.

mod machineconfig;
mod git_remotes;
mod git_signatures;
mod git_site;
mod sops;
mod sops_documents;
