//! What a snapshot holds. It is a bbolt database, whose bucket `key` has each revision of each key.
//! A stream allows no seeking, so one reading finds that bucket's pages, and a second reads them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, Read};

use prost::Message;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

const MAGIC: u32 = 0xed0c_daed;
/// Of a page, and of each of its elements.
const HEADER: usize = 16;
const BRANCH: u64 = 0x01;
const LEAF: u64 = 0x02;
const META: u64 = 0x04;
const IS_BUCKET: u64 = 0x01;
/// Kubernetes publishes its CA there.
const ROOT_CA: &[u8] = b"/registry/configmaps/kube-system/kube-root-ca.crt";
/// A revision is 17 bytes, and that of a deletion has one more.
const TOMBSTONE: usize = 18;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    pub revision: u64,
    pub keys: u64,
    /// By the first word of their keys: a resource, or the group of custom ones.
    pub objects: BTreeMap<String, u64>,
    #[serde(skip)]
    root_ca: String,
}

impl Contents {
    /// False if it cannot tell, as when ConfigMaps are encrypted.
    pub(super) fn has_another_ca(&self, pem: &str) -> bool {
        let base64 = |text: &str| text.replace("\\n", "").replace(char::is_whitespace, "");
        self.root_ca.contains("BEGIN CERTIFICATE") && !base64(&self.root_ca).contains(&base64(pem))
    }
}

#[derive(Message)]
struct KeyValue {
    #[prost(bytes, tag = "1")]
    key: Vec<u8>,
    #[prost(bytes, tag = "5")]
    value: Vec<u8>,
}

/// With those that it overflows into.
struct Page<'a>(&'a [u8]);

impl<'a> Page<'a> {
    fn number(&self, at: usize, width: usize) -> Option<u64> {
        let bytes = self.0.get(at..at + width)?.iter().rev();
        Some(bytes.fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn id(&self) -> Option<u64> {
        self.number(0, 8)
    }

    fn is(&self, kind: u64) -> bool {
        self.number(8, 2) == Some(kind)
    }

    fn overflow(&self) -> u64 {
        self.number(12, 4).unwrap_or_default()
    }

    /// Where each element's header is.
    fn elements(&self) -> impl Iterator<Item = usize> + use<> {
        (1..=self.number(10, 2).unwrap_or_default() as usize).map(|place| place * HEADER)
    }

    fn children(&self) -> Vec<u64> {
        self.elements()
            .map_while(|at| self.number(at + 8, 8))
            .collect()
    }

    /// Each one's flags, key and value.
    fn entries(&self) -> impl Iterator<Item = (u64, &'a [u8], &'a [u8])> {
        self.elements().map_while(|at| {
            let field = |place: usize| self.number(at + place * 4, 4);
            let rest = self.0.get(at + field(1)? as usize..)?;
            let (key, rest) = rest.split_at_checked(field(2)? as usize)?;
            Some((field(0)?, key, rest.get(..field(3)? as usize)?))
        })
    }
}

pub(super) struct Tree {
    page_size: usize,
    leaves: BTreeSet<u64>,
    /// A small bucket has its one leaf inside its parent's.
    inline: Zeroizing<Vec<u8>>,
}

impl Tree {
    /// None if it is no database of etcd's. A freed page may look like any other, so all that might
    /// be branches are noted, and only those below the root are followed.
    pub fn of(plain: impl Read) -> io::Result<Option<Self>> {
        let mut plain = BufReader::new(plain);
        let mut page = Zeroizing::new(vec![0; 2 * HEADER]);
        plain.read_exact(&mut page)?;
        let page_size = Page(&page).number(HEADER + 8, 4).unwrap_or_default() as usize;
        if Page(&page).number(HEADER, 4) != Some(MAGIC.into())
            || !(1024..=1 << 16).contains(&page_size)
        {
            return Ok(None);
        }
        page.resize(page_size, 0);
        plain.read_exact(&mut page[2 * HEADER..])?;
        let mut branches = BTreeMap::new();
        let mut buckets = BTreeMap::new();
        // The transaction, and its root.
        let mut newest = None;
        for id in 0.. {
            let read = Page(&page);
            if id < 2 && read.is(META) {
                newest = newest.max(read.number(HEADER + 48, 8).zip(read.number(HEADER + 16, 8)));
            } else if read.id() == Some(id) && read.is(BRANCH) {
                branches.insert(id, read.children());
            } else if read.id() == Some(id) && read.is(LEAF) {
                let mut entries = read.entries();
                let found =
                    entries.find(|(flags, key, _)| flags & IS_BUCKET != 0 && *key == b"key");
                buckets.extend(found.map(|(.., value)| (id, Zeroizing::new(value.to_vec()))));
            }
            match plain.read_exact(&mut page) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                outcome => outcome?,
            }
        }
        let of_root = newest
            .map(|(_, root)| leaves_below(root, &branches))
            .unwrap_or_default();
        let Some(bucket) = of_root.iter().find_map(|leaf| buckets.get(leaf)) else {
            return Ok(None);
        };
        let root = Page(bucket).id().filter(|root| *root != 0);
        Ok(Some(Self {
            page_size,
            leaves: root
                .map(|root| leaves_below(root, &branches))
                .unwrap_or_default(),
            inline: bucket.get(HEADER..).unwrap_or_default().to_vec().into(),
        }))
    }
}

fn leaves_below(root: u64, branches: &BTreeMap<u64, Vec<u64>>) -> BTreeSet<u64> {
    let mut seen = BTreeSet::new();
    let mut next = vec![root];
    while let Some(id) = next.pop() {
        if seen.insert(id) {
            next.extend(branches.get(&id).into_iter().flatten());
        }
    }
    seen.retain(|id| !branches.contains_key(id));
    seen
}

pub(super) fn read(tree: &Tree, plain: impl Read) -> io::Result<Contents> {
    let mut contents = Contents::default();
    // Each key's last revision.
    let mut last = BTreeMap::<Vec<u8>, Vec<u8>>::new();
    let mut note = |page: Page| {
        for (_, revision, value) in page.entries() {
            let KeyValue { key, value } = KeyValue::decode(value).unwrap_or_default();
            let value = Zeroizing::new(value);
            if last.get(&key).is_none_or(|known| known[..] < *revision) {
                if key == ROOT_CA {
                    contents.root_ca = String::from_utf8_lossy(&value).into_owned();
                }
                last.insert(key, revision.to_vec());
            }
        }
    };
    note(Page(&tree.inline));
    let mut plain = BufReader::new(plain);
    let size = tree.page_size as u64;
    let mut position = 0;
    for id in &tree.leaves {
        io::copy(
            &mut plain
                .by_ref()
                .take(id.saturating_sub(position).saturating_mul(size)),
            &mut io::sink(),
        )?;
        let mut page = Zeroizing::new(Vec::with_capacity(tree.page_size));
        plain.by_ref().take(size).read_to_end(&mut page)?;
        let overflow = Page(&page).overflow();
        plain
            .by_ref()
            .take(overflow * size)
            .read_to_end(&mut page)?;
        note(Page(&page));
        position = id.saturating_add(1 + overflow);
    }
    for (key, revision) in last {
        let main = revision.first_chunk().copied().map(u64::from_be_bytes);
        contents.revision = contents.revision.max(main.unwrap_or_default());
        if revision.len() < TOMBSTONE {
            contents.keys += 1;
            let key = String::from_utf8_lossy(&key);
            if let Some((kind, _)) = key
                .strip_prefix("/registry/")
                .and_then(|it| it.split_once('/'))
            {
                let kind = if kind == "minions" { "nodes" } else { kind };
                *contents.objects.entry(kind.to_owned()).or_default() += 1;
            }
        }
    }
    Ok(contents)
}
