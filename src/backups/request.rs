//! A person's `kedge snapshot`, as the daemon and the command on its own both answer it.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use kedge_base::problem::Problem;
use kedge_sops::Keys;
use serde::{Deserialize, Serialize};

use super::{Backups, Listing, Verdict};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Request {
    pub cluster: String,
    pub verb: Verb,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Verb {
    Take,
    List,
    Verify(Option<String>),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Answer {
    Listing(Listing),
    Verified { verified: Vec<Verdict> },
}

impl Request {
    /// `known` are the control planes' addresses, besides those in Git.
    pub async fn answer(
        &self,
        backups: &Backups<'_>,
        known: &[Ipv4Addr],
        find_keys: &(dyn Fn() -> Result<Keys, Problem> + Send + Sync),
    ) -> Result<Answer, Problem> {
        match &self.verb {
            Verb::List => Ok(Answer::Listing(backups.list().await)),
            Verb::Verify(wanted) => {
                let verified = backups
                    .verify(wanted.as_deref(), &Arc::new(find_keys()?))
                    .await?;
                Ok(Answer::Verified { verified })
            }
            Verb::Take => {
                let declared = backups.cluster.control_planes().filter_map(|node| node.ip);
                let addresses = BTreeSet::from_iter(declared.chain(known.iter().copied()));
                let name = backups.take(&Vec::from_iter(addresses)).await?.file_name();
                let copied = backups.copy_to_s3(&BTreeSet::new()).await;
                let mut listing = backups.list().await;
                listing.snapshots.retain(|entry| entry.name == name);
                listing.errors = Vec::from_iter(copied.err().or(listing.errors.pop()));
                Ok(Answer::Listing(listing))
            }
        }
    }
}
