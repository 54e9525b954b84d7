//! Files in storages, resource pools and Ceph pools.

use std::collections::{BTreeMap, BTreeSet};

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use sha2::{Digest, Sha256};

use super::{Error, Payload, ProxmoxClient, text};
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

    /// Overwrites a file of that name.
    pub(crate) async fn upload_iso(
        &self,
        host: &str,
        storage: &str,
        file: &str,
        iso: &[u8],
    ) -> Result<(), Error> {
        let sum = hex::encode(Sha256::digest(iso));
        // No file holds its own sum. pveproxy reads fields only up to the file, and in this order.
        let boundary = &sum[..40];
        let head = |rest: String| {
            format!("--{boundary}\r\nContent-Disposition: form-data; name={rest}\r\n")
        };
        let fields = [
            ("content", "iso"),
            ("checksum-algorithm", "sha256"),
            ("checksum", &sum),
        ];
        let fields = fields.map(|(name, value)| head(format!("\"{name}\"\r\n\r\n{value}")));
        let own = head(format!(
            "\"filename\"; filename=\"{file}\"\r\nContent-Type: application/octet-stream\r\n"
        ));
        let (start, end) = (fields.concat() + &own, format!("\r\n--{boundary}--\r\n"));
        let body = &[start.as_bytes(), iso, end.as_bytes()].concat().into();
        let path = format!("nodes/{host}/storage/{storage}/upload");
        let reply = self
            .envelope(Method::POST, &path, Payload::Multipart { boundary, body })
            .await?;
        self.wait_for_task(&text(&reply["data"])).await
    }

    pub(crate) async fn delete_file(&self, host: &str, volume: &str) -> Result<(), Error> {
        let storage = volume.split(':').next().unwrap_or_default();
        let volume = utf8_percent_encode(volume, NON_ALPHANUMERIC);
        let path = format!("nodes/{host}/storage/{storage}/content/{volume}");
        self.perform(Method::DELETE, &path, &[]).await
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

    pub(crate) async fn leave_pool(&self, vmid: VmId, pool: &str) -> Result<(), Error> {
        let params = [
            ("poolid", pool.to_owned()),
            ("vms", vmid.to_string()),
            ("delete", "1".into()),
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
