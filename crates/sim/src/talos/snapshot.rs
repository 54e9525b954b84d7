//! etcd snapshots: a bbolt file of whole pages, followed by its SHA-256.
//!
//! The first four pages are an empty database. The pages after them hold the simulator's objects as
//! JSON.

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::etcd::EtcdCluster;
use crate::guests::timeline::fingerprint;
use crate::kubernetes::store::Store;

const PAGE: usize = 4096;
const MAGIC: u32 = 0xed0c_daed;
const META: u16 = 0x04;
const FREELIST: u16 = 0x10;
const LEAF: u16 = 0x02;

pub fn take(etcd_cluster: &EtcdCluster) -> Vec<u8> {
    let objects: Vec<_> = etcd_cluster
        .store
        .everything()
        .map(|object| object.text())
        .collect();
    let payload = format!(
        "[{},{},[{}]]",
        etcd_cluster.marker,
        etcd_cluster.store.revision,
        objects.join(",")
    );
    let pages = 4 + payload.len().div_ceil(PAGE);
    let mut file = Vec::with_capacity(pages * PAGE + 32);
    for (id, flags) in (0u64..).zip([META, META, FREELIST, LEAF]) {
        file.extend([&id.to_le_bytes()[..], &flags.to_le_bytes(), &[0; 6]].concat());
        if flags == META {
            let format = [MAGIC, 2, PAGE as u32, 0].map(u32::to_le_bytes).concat();
            // The root's page and sequence, the freelist's page, the number of pages and the
            // transaction.
            let meta = [
                format,
                [3, 0, 2, pages as u64, id].map(u64::to_le_bytes).concat(),
            ]
            .concat();
            file.extend([&meta[..], &fingerprint(&meta).to_le_bytes()].concat());
        }
        file.resize(file.len().next_multiple_of(PAGE), 0);
    }
    file.extend(payload.as_bytes());
    file.resize(pages * PAGE, b' ');
    file.extend(Sha256::digest(&file));
    file
}

/// The data's marker and the objects, unless etcd would refuse the file.
pub fn restore(file: &[u8], check_hash: bool) -> Option<(u64, Store)> {
    let (database, hash) = file.split_at(file.len() - file.len() % PAGE);
    if check_hash && hash != &Sha256::digest(database)[..] {
        return None;
    }
    let (marker, revision, objects): (u64, u64, Vec<Value>) =
        serde_json::from_slice(database.get(4 * PAGE..)?).ok()?;
    Some((marker, Store::restored(marker, revision, objects)))
}
