//! One cluster's snapshots, here and in S3, as the daemon and the commands both handle them. None
//! of this goes through the queue, since it writes to no cluster.

mod copy;
mod request;
mod restore;

use std::collections::BTreeMap;
use std::fs::File;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

pub use copy::Copied;
use kedge_base::Time;
use kedge_base::problem::Problem;
use kedge_io::clients::talos::TalosClient;
use kedge_io::snapshots::{
    self, Contents, OnProgress, OpenError, Snapshot, SnapshotBucket, SnapshotFolder, Verified,
};
use kedge_model::{Cluster, LocalEtcd, Seen};
use kedge_sops::Keys;
pub use request::{Answer, Request, Verb};
pub use restore::{Chosen, Remains};
use serde::{Deserialize, Serialize};

use crate::reconcile::Context;

pub struct Backups<'a> {
    pub context: &'a Context,
    pub cluster: &'a Cluster,
    /// Those of other kedges on this machine, which are only read.
    pub other_folders: Vec<SnapshotFolder>,
    pub on_progress: OnProgress<'a>,
}

/// Scripts read these fields, as they do those below.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listing {
    /// The newest first.
    pub snapshots: Vec<Entry>,
    /// Why S3's copies are missing from the list.
    pub errors: Vec<Problem>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub taken: Time,
    pub reason: String,
    /// As it is stored.
    pub bytes: u64,
    /// Its copies on this machine.
    pub files: Vec<PathBuf>,
    pub s3: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Verdict {
    /// A file's path, or an object's URL.
    pub copy: String,
    pub taken: Option<Time>,
    pub plain_bytes: u64,
    pub contents: Option<Contents>,
}

/// One copy of a snapshot.
#[derive(Clone)]
pub enum Place {
    File(PathBuf),
    S3(Snapshot),
}

impl Entry {
    fn new(snapshot: &Snapshot, bytes: u64) -> Self {
        Self {
            name: snapshot.file_name(),
            taken: snapshot.taken,
            reason: snapshot.reason().to_owned(),
            bytes,
            files: Vec::new(),
            s3: None,
        }
    }

    /// The nearest first.
    fn places(&self) -> impl Iterator<Item = Place> {
        let in_s3 = self.s3.as_ref().and_then(|_| Snapshot::parse(&self.name));
        self.files
            .iter()
            .cloned()
            .map(Place::File)
            .chain(in_s3.map(Place::S3))
    }
}

impl<'a> Backups<'a> {
    pub fn of(context: &'a Context, cluster: &'a Cluster) -> Self {
        Self {
            context,
            cluster,
            other_folders: Vec::new(),
            on_progress: &drop,
        }
    }

    fn bucket(&self) -> Result<Option<SnapshotBucket<'a>>, Problem> {
        SnapshotBucket::of(&*self.context.connector, self.cluster).transpose()
    }

    fn talos(&self) -> TalosClient {
        let Context {
            connector, clock, ..
        } = self.context;
        TalosClient::new(connector.clone(), *clock, self.cluster.bundle.clone())
    }

    /// From the first of these control planes whose etcd is healthy.
    pub async fn take(&self, control_planes: &[Ipv4Addr]) -> Result<Snapshot, Problem> {
        let talos = self.talos();
        let mut reasons = Vec::new();
        for address in control_planes {
            let why = match talos.node(*address).etcd(true).await {
                Seen::Known(LocalEtcd::Healthy { learner: false, .. }) => {
                    return self.take_from(&talos, *address, Snapshot::MANUAL).await;
                }
                Seen::Known(LocalEtcd::Unhealthy(why)) => why,
                Seen::Unknown(why) => why.message,
                _ => "it is no member".into(),
            };
            reasons.push(format!("{address}: {why}"));
        }
        Err(Problem::new("no control plane has a healthy etcd").hint(reasons.join("; ")))
    }

    async fn take_from(
        &self,
        talos: &TalosClient,
        from: Ipv4Addr,
        why: &str,
    ) -> Result<Snapshot, Problem> {
        let snapshot = Snapshot::new(self.cluster, self.context.clock.now(), Some(why.into()));
        let target = (&self.context.snapshots, self.cluster);
        let taken = snapshots::take((talos, from), target, &snapshot, self.on_progress).await;
        taken
            .map(|()| snapshot)
            .map_err(|error| Problem::new(error.reason))
    }

    pub async fn list(&self) -> Listing {
        let name = &self.cluster.name;
        let mut entries = BTreeMap::new();
        for folder in [&self.context.snapshots]
            .into_iter()
            .chain(&self.other_folders)
        {
            for snapshot in folder
                .list(name)
                .into_iter()
                .filter(|it| it.may_be_of(self.cluster))
            {
                let path = folder.path(name, &snapshot).expect("it was listed there");
                let new = Entry::new(&snapshot, path.metadata().map_or(0, |it| it.len()));
                let entry = entries.entry(snapshot).or_insert(new);
                if !entry.files.contains(&path) {
                    entry.files.push(path);
                }
            }
        }
        let in_s3 = async {
            if let Some(bucket) = self.bucket()? {
                for (snapshot, bytes) in self.good_in(&bucket).await? {
                    let (new, url) = (Entry::new(&snapshot, bytes), bucket.url(&snapshot));
                    entries.entry(snapshot).or_insert(new).s3 = Some(url);
                }
            }
            Ok(())
        };
        let errors = Vec::from_iter(in_s3.await.err());
        let snapshots = entries.into_values().rev().collect();
        Listing { snapshots, errors }
    }

    /// Without those that have been found damaged.
    async fn good_in(
        &self,
        bucket: &SnapshotBucket<'_>,
    ) -> Result<BTreeMap<Snapshot, u64>, Problem> {
        let damaged = self
            .context
            .journal
            .snapshot_checks(&self.cluster.name)
            .damaged_in_s3;
        let mut listed = bucket.list().await?;
        listed.retain(|snapshot, _| !damaged.contains(&snapshot.file_name()));
        Ok(listed)
    }

    /// Reads a copy to its end. One in S3 is first downloaded, still encrypted, to a file that has
    /// no name.
    pub async fn open(&self, place: &Place, keys: &Arc<Keys>) -> Result<Verified, OpenError> {
        let file = async {
            match place {
                Place::File(path) => File::open(path)
                    .map_err(|error| Problem::new(format!("cannot be read: {error}"))),
                Place::S3(snapshot) => {
                    let bucket = self.bucket()?.expect("it was listed there");
                    let file = self
                        .context
                        .snapshots
                        .begin(&self.cluster.name)?
                        .into_file();
                    bucket.download(snapshot, file, self.on_progress).await
                }
            }
        };
        Verified::open(
            file.await.map_err(OpenError::Unread)?,
            keys.clone(),
            self.on_progress,
        )
        .await
    }

    pub fn name_of(&self, place: &Place) -> String {
        match (place, self.bucket()) {
            (Place::File(path), _) => path.display().to_string(),
            (Place::S3(snapshot), Ok(Some(bucket))) => bucket.url(snapshot),
            (Place::S3(snapshot), _) => snapshot.file_name(),
        }
    }

    /// Every copy of the newest snapshot; or that which `wanted` names, as a path or as `list` shows it.
    pub async fn verify(
        &self,
        wanted: Option<&str>,
        keys: &Arc<Keys>,
    ) -> Result<Vec<Verdict>, Problem> {
        let (places, taken) = match wanted {
            Some(wanted) => self.find(wanted).await?,
            None => {
                let newest = self.whole_list().await?.remove(0);
                (newest.places().collect(), Some(newest.taken))
            }
        };
        let mut verdicts = Vec::new();
        for place in places {
            let recovery = self.open_whole(&place, keys).await?;
            verdicts.push(Verdict {
                copy: self.name_of(&place),
                taken,
                plain_bytes: recovery.bytes(),
                contents: recovery.contents,
            });
        }
        Ok(verdicts)
    }

    async fn open_whole(
        &self,
        place: &Place,
        keys: &Arc<Keys>,
    ) -> Result<snapshots::Recovery, Problem> {
        let opened = async {
            self.open(place, keys)
                .await?
                .for_cluster(self.cluster)
                .await
        };
        opened
            .await
            .map_err(|problem: Problem| problem.in_file(self.name_of(place)))
    }

    /// The copies of what a person has named, and when it was taken if its name tells.
    async fn find(&self, wanted: &str) -> Result<(Vec<Place>, Option<Time>), Problem> {
        let path = PathBuf::from(wanted);
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let named = Snapshot::parse(&name);
        if named.as_ref().is_some_and(|it| !it.may_be_of(self.cluster)) {
            return Err(Problem::new(format!(
                "the snapshot is of another cluster than `{}`",
                self.cluster.name
            ))
            .in_file(wanted));
        }
        let taken = named.as_ref().map(|it| it.taken);
        if path.exists() || named.is_none() {
            return Ok((vec![Place::File(path)], taken));
        }
        let Listing { snapshots, errors } = self.list().await;
        let entry = snapshots.iter().filter(|entry| entry.name == name);
        let is_meant =
            |place: &Place| !wanted.starts_with("s3://") || matches!(place, Place::S3(_));
        let places: Vec<_> = entry.flat_map(Entry::places).filter(is_meant).collect();
        if places.is_empty() {
            let unknown = Problem::new(format!("there is no snapshot {name}"));
            let unknown = unknown.hint(format!(
                "`kedge snapshot list {}` shows them",
                self.cluster.name
            ));
            return Err(errors.into_iter().next().unwrap_or(unknown));
        }
        Ok((places, taken))
    }

    /// At least one, the newest first. Without S3's answer, nobody knows which that is.
    async fn whole_list(&self) -> Result<Vec<Entry>, Problem> {
        let name = &self.cluster.name;
        let Listing {
            mut snapshots,
            errors,
        } = self.list().await;
        if let Some(problem) = errors.into_iter().next() {
            let advice = problem.hint.clone().unwrap_or_default();
            return Err(problem.hint(format!(
                "{advice}; or name a snapshot with --snapshot, though S3 may have a newer one"
            )));
        }
        if snapshots.is_empty() {
            return Err(Problem::new(format!("no snapshot of `{name}` can be read"))
                .hint("give a --snapshot; or run as the daemon's user, with its --config"));
        }
        // One that a fast clock has dated ahead is not the newest.
        let now = self.context.clock.now();
        snapshots.sort_by_key(|entry| entry.taken > now);
        Ok(snapshots)
    }
}
