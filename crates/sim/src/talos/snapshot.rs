//! etcd snapshots: a bbolt file of whole pages, followed by its SHA-256.
//!
//! After the two meta pages and the freelist come the root, which has only the bucket `key`, that
//! bucket's branch, and its leaves. Values are JSON, where Kubernetes would mostly use protobuf.

use prost::Message;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::etcd::EtcdCluster;
use crate::guests::timeline::{fingerprint, mix};
use crate::kubernetes::store::Store;

const PAGE: usize = 4096;
const HEADER: usize = 16;
const MAGIC: u32 = 0xed0c_daed;
const META: u16 = 0x04;
const FREELIST: u16 = 0x10;
const LEAF: u16 = 0x02;
const BRANCH: u16 = 0x01;
const ROOT_PAGE: u64 = 3;
const FIRST_LEAF: u64 = 5;
/// So many fit into the one branch page.
const MOST_LEAVES: usize = 100;
/// Holds the data's marker.
const MARKER: &[u8] = b"simulator";

#[derive(Message)]
struct KeyValue {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "5")]
    value: Vec<u8>,
}

pub fn take(etcd_cluster: &EtcdCluster, padding: usize) -> Vec<u8> {
    let store = &etcd_cluster.store;
    let objects = store.everything().map(|object| {
        let plural = store.type_of(&object.json).map_or("", |kind| &kind.plural);
        let plural = if plural == "nodes" { "minions" } else { plural };
        let parts = ["/registry", plural, &object.namespace, &object.name];
        let key = Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join("/");
        (key.into_bytes(), object.text().as_bytes().to_vec())
    });
    let marker = (
        MARKER.to_vec(),
        etcd_cluster.marker.to_string().into_bytes(),
    );
    let entries: Vec<_> = (0u64..)
        .zip(objects.chain([marker]))
        .map(|(place, (key, value))| {
            let revision = [
                &store.revision.to_be_bytes()[..],
                b"_",
                &place.to_be_bytes(),
            ]
            .concat();
            (revision, KeyValue { key, value }.encode_to_vec())
        })
        .collect();

    let mut leaves = Vec::new();
    let mut children = Vec::new();
    for chunk in entries.chunks(entries.len().div_ceil(MOST_LEAVES).max(16)) {
        let id = FIRST_LEAF + (leaves.len() / PAGE) as u64;
        children.push((chunk[0].0.clone(), id));
        leaves.extend(leaf(id, 0, chunk));
    }
    let bucket = [ROOT_PAGE + 1, 0].map(u64::to_le_bytes).concat();
    let pages = FIRST_LEAF + (leaves.len() / PAGE) as u64;
    let mut file = [
        meta(0, pages),
        meta(1, pages),
        page(2, FREELIST, 0, &[]),
        leaf(ROOT_PAGE, 1, &[(b"key".to_vec(), bucket)]),
        branch(ROOT_PAGE + 1, &children),
        leaves,
    ]
    .concat();
    file.extend((0..padding as u64 / 8).flat_map(|word| mix(word).to_le_bytes()));
    file.extend(Sha256::digest(&file));
    file
}

fn page(id: u64, kind: u16, count: usize, body: &[u8]) -> Vec<u8> {
    let size = (HEADER + body.len()).next_multiple_of(PAGE);
    let overflow = (size / PAGE - 1) as u32;
    let header = [
        &id.to_le_bytes()[..],
        &kind.to_le_bytes(),
        &(count as u16).to_le_bytes(),
        &overflow.to_le_bytes(),
    ];
    let mut page = [&header.concat(), body].concat();
    page.resize(size, 0);
    page
}

fn meta(id: u64, pages: u64) -> Vec<u8> {
    let format = [MAGIC, 2, PAGE as u32, 0].map(u32::to_le_bytes).concat();
    // The root's page and sequence, the freelist's page, the number of pages and the transaction.
    let meta = [
        format,
        [ROOT_PAGE, 0, 2, pages, id].map(u64::to_le_bytes).concat(),
    ]
    .concat();
    page(
        id,
        META,
        0,
        &[&meta[..], &fingerprint(&meta).to_le_bytes()].concat(),
    )
}

/// Each element's header says how far from itself its key begins.
fn leaf(id: u64, flags: u32, entries: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let (mut headers, mut data) = (Vec::new(), Vec::new());
    for (place, (key, value)) in entries.iter().enumerate() {
        let distance = (entries.len() - place) * HEADER + data.len();
        headers.extend(
            [flags, distance as u32, key.len() as u32, value.len() as u32]
                .map(u32::to_le_bytes)
                .concat(),
        );
        data.extend([&key[..], value].concat());
    }
    page(id, LEAF, entries.len(), &[headers, data].concat())
}

fn branch(id: u64, children: &[(Vec<u8>, u64)]) -> Vec<u8> {
    let (mut headers, mut keys) = (Vec::new(), Vec::new());
    for (place, (key, child)) in children.iter().enumerate() {
        let distance = (children.len() - place) * HEADER + keys.len();
        headers.extend(
            [distance as u32, key.len() as u32]
                .map(u32::to_le_bytes)
                .concat(),
        );
        headers.extend(child.to_le_bytes());
        keys.extend_from_slice(key);
    }
    page(id, BRANCH, children.len(), &[headers, keys].concat())
}

/// The database, unless etcd would refuse the file.
pub fn checked(file: &[u8], check_hash: bool) -> Option<&[u8]> {
    let (database, hash) = file.split_at(file.len() - file.len() % PAGE);
    (!check_hash || hash == &Sha256::digest(database)[..]).then_some(database)
}

/// The data's marker and the objects, of a database that `take` has made.
pub fn restore(database: &[u8]) -> Option<(u64, Store)> {
    let number = |bytes: &[u8], at: usize| {
        Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    };
    let (mut marker, mut revision, mut objects) = (None, 0, Vec::<Value>::new());
    let mut rest = database.get(FIRST_LEAF as usize * PAGE..)?;
    while !rest.is_empty() {
        for place in 1..=number(rest, 8)? >> 16 {
            let element = rest.get(place * HEADER..)?;
            let (key, value) = element
                .get(number(element, 4)?..)?
                .split_at_checked(number(element, 8)?)?;
            revision = u64::from_be_bytes(*key.first_chunk()?);
            let stored = KeyValue::decode(value.get(..number(element, 12)?)?).ok()?;
            if stored.key == MARKER {
                marker = serde_json::from_slice(&stored.value).ok();
            } else {
                objects.push(serde_json::from_slice(&stored.value).ok()?);
            }
        }
        rest = rest.get((1 + number(rest, 12)?) * PAGE..)?;
    }
    Some((marker?, Store::restored(marker?, revision, objects)))
}
