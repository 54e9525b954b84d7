//! Files in storages, resource pools and Ceph pools.

use std::collections::{BTreeMap, BTreeSet};

use http::Method;

use super::{Error, ProxmoxClient, text};
use kedge_model::{CephPool, Download, Replicas, VmId};

impl ProxmoxClient {
    pub async fn files(
        &self,
        host: &str,
        storage: &str,
        content: &str,
    ) -> Result<BTreeSet<String>, Error> {
        let rows = self
            .rows(
                &format!("nodes/{host}/storage/{storage}/content"),
                &[("content", content.into())],
            )
            .await?;
        Ok(rows.iter().map(|row| text(&row["volid"])).collect())
    }

    /// Does nothing if the file is there once the host's running downloads, an earlier process's
    /// among them, have ended.
    pub(crate) async fn download(
        &self,
        host: &str,
        storage: &str,
        download: &Download,
    ) -> Result<(), Error> {
        self.wait_for_tasks(host, "download").await?;
        let files = self.files(host, storage, download.content()).await?;
        if download.volume_among(&files, storage).is_some() {
            return Ok(());
        }
        // Any bytes pass for a raw image, so that is tried last.
        match (self.fetch(host, storage, download).await, download.as_raw()) {
            (Err(error), Some(raw)) if error.says("not in qcow2 format") => {
                self.fetch(host, storage, &raw).await
            }
            (fetched, _) => fetched,
        }
    }

    async fn fetch(&self, host: &str, storage: &str, download: &Download) -> Result<(), Error> {
        let mut params = vec![
            ("content", download.content().into()),
            ("filename", download.file()),
            ("url", download.url.clone()),
        ];
        if let Some((algorithm, sum)) = &download.checksum {
            params.extend([
                ("checksum-algorithm", algorithm.to_string()),
                ("checksum", sum.clone()),
            ]);
        }
        self.perform(
            Method::POST,
            &format!("nodes/{host}/storage/{storage}/download-url"),
            &params,
        )
        .await
    }

    /// Only those that the token may see.
    pub async fn pools(&self) -> Result<BTreeSet<String>, Error> {
        Ok(self
            .rows("pools", &[])
            .await?
            .iter()
            .map(|row| text(&row["poolid"]))
            .collect())
    }

    pub(crate) async fn create_pool(&self, pool: &str) -> Result<(), Error> {
        self.perform(Method::POST, "pools", &[("poolid", pool.to_owned())])
            .await
    }

    pub(crate) async fn join_pool(&self, vmid: VmId, pool: &str) -> Result<(), Error> {
        let params = [
            ("poolid", pool.to_owned()),
            ("vms", vmid.to_string()),
            ("allow-move", "1".into()),
        ];
        self.perform(Method::PUT, "pools", &params).await
    }

    pub async fn ceph_pools(&self, host: &str) -> Result<BTreeMap<String, Replicas>, Error> {
        let rows = self.rows(&format!("nodes/{host}/ceph/pool"), &[]).await?;
        let number = |value| text(value).parse().unwrap_or_default();
        let pools = rows.iter().map(|row| {
            (
                text(&row["pool_name"]),
                Replicas {
                    size: number(&row["size"]),
                    min_size: number(&row["min_size"]),
                },
            )
        });
        Ok(pools.collect())
    }

    /// Never twice: Proxmox would set an existing pool's size.
    pub(crate) async fn create_ceph_pool(
        &self,
        host: &str,
        name: &str,
        pool: CephPool,
    ) -> Result<(), Error> {
        self.wait_for_tasks(host, "cephcreatepool").await?;
        if self.ceph_pools(host).await?.contains_key(name) {
            return Ok(());
        }
        let params = [
            ("name", name.to_owned()),
            ("size", pool.replicas.size.to_string()),
            ("min_size", pool.replicas.min_size.to_string()),
            ("pg_autoscale_mode", "on".into()),
            ("add_storages", u8::from(pool.is_storage).to_string()),
        ];
        self.perform(Method::POST, &format!("nodes/{host}/ceph/pool"), &params)
            .await
    }
}
