//! One cluster's snapshots in S3, as `PREFIX/SITE/CLUSTER/NAME`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};

use bytes::Bytes;

use super::{OnProgress, Snapshot, blocking, cannot_read};
use crate::clients::Connector;
use crate::clients::s3::{Error, PART, S3Client};
use kedge_base::problem::Problem;
use kedge_model::Cluster;

pub struct SnapshotBucket<'a> {
    client: S3Client,
    cluster: &'a Cluster,
    folder: String,
}

impl<'a> SnapshotBucket<'a> {
    /// None if the cluster has no S3.
    pub fn of(connector: &dyn Connector, cluster: &'a Cluster) -> Option<Result<Self, Problem>> {
        let s3 = cluster.policy.snapshots.s3.as_ref()?;
        Some(S3Client::new(connector, s3).map(|client| Self {
            client,
            cluster,
            folder: format!("{}{}/{}/", s3.prefix, cluster.site, cluster.name),
        }))
    }

    pub fn url(&self, snapshot: &Snapshot) -> String {
        format!("s3://{}/{}", self.client.bucket(), self.key(snapshot))
    }

    fn key(&self, snapshot: &Snapshot) -> String {
        format!("{}{}", self.folder, snapshot.file_name())
    }

    /// Those of this cluster's secrets bundle, with their sizes.
    pub async fn list(&self) -> Result<BTreeMap<Snapshot, u64>, Problem> {
        let objects = self.client.list(&self.folder).await?;
        let own = objects.into_iter().filter_map(|(key, bytes)| {
            let snapshot = Snapshot::parse(key.strip_prefix(&self.folder)?)?;
            let is_own = snapshot.bundle.as_ref() == Some(&self.cluster.bundle_fingerprint);
            is_own.then_some((snapshot, bytes))
        });
        Ok(own.collect())
    }

    /// S3 shows an object only once it is whole.
    pub async fn upload(
        &self,
        snapshot: &Snapshot,
        file: File,
        on_progress: OnProgress<'_>,
    ) -> Result<(), Problem> {
        let key = self.key(snapshot);
        let (mut part, mut file) = next_part(file).await?;
        if part.len() < PART {
            on_progress(part.len() as u64);
            return Ok(self.client.put(&key, part).await?);
        }
        let mut upload = self.client.begin_upload(&key).await?;
        let send = async {
            while !part.is_empty() {
                on_progress(part.len() as u64);
                upload.send(part).await?;
                (part, file) = next_part(file).await?;
            }
            Ok(upload.complete().await?)
        };
        let outcome = send.await;
        if outcome.is_err() {
            upload.abort().await;
        }
        outcome
    }

    /// As it is stored, so encrypted.
    pub async fn download(
        &self,
        snapshot: &Snapshot,
        mut into: File,
        on_progress: OnProgress<'_>,
    ) -> Result<File, Problem> {
        let key = self.key(snapshot);
        let mut position = 0;
        loop {
            let (part, size) = self.client.get_part(&key, position).await?;
            position += part.len() as u64;
            on_progress(part.len() as u64);
            let is_last = position >= size || part.is_empty();
            let written = blocking(move || into.write_all(&part).map(|()| into)).await;
            into = written
                .map_err(|error| Problem::new(format!("cannot save the download: {error}")))?;
            if is_last {
                return Ok(into);
            }
        }
    }

    /// False if the key may not.
    pub async fn delete(&self, snapshot: &Snapshot) -> Result<bool, Problem> {
        match self.client.delete(&self.key(snapshot)).await {
            Ok(()) => Ok(true),
            Err(Error::Refused {
                status: 401 | 403 | 405,
                ..
            }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

async fn next_part(file: File) -> Result<(Bytes, File), Problem> {
    // Here, since each thread of the blocking pool would keep one.
    let mut part = Vec::with_capacity(PART);
    blocking(move || {
        (&file)
            .take(PART as u64)
            .read_to_end(&mut part)
            .map_err(cannot_read)?;
        Ok((part.into(), file))
    })
    .await
}
