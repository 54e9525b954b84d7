//! Tests against real programs and upstream data. A missing one fails the test.

mod git_remotes;
mod git_signatures;
mod git_site;
mod machineconfig;
mod sops;
mod sops_documents;
