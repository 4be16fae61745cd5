//! A short cut for the pairs that most telemetry consists of: a key from a dictionary, with a value
//! that is a oneof's first choice and from a dictionary too.

use super::Value;
use super::column::{Column, Fault};
use super::plan::{Coding, Node};

/// Where a multimap of such pairs has them.
#[derive(Clone, Copy, Debug)]
pub(super) struct LabelPlan {
    /// Of the keys, the choices and the texts.
    columns: [u16; 3],
    /// Of the keys and the texts.
    dictionaries: [u16; 2],
    choice_bits: u8,
}

impl LabelPlan {
    /// `None` unless `node` is a multimap of that shape.
    pub(super) fn of(node: &Node, nodes: &[Node]) -> Option<Self> {
        let at =
            |index: u16, coding| nodes.get(usize::from(index)).filter(|it| it.coding == coding);
        let (Coding::Multimap, &[keys, choices]) = (node.coding, &*node.children) else {
            return None;
        };
        let oneof = at(choices, Coding::Oneof)?;
        let texts = *oneof.children.first()?;
        let dictionaries =
            [at(keys, Coding::Text)?.dictionary?, at(texts, Coding::Text)?.dictionary?];
        Some(Self { columns: [keys, choices, texts], dictionaries, choice_bits: oneof.choice_bits })
    }

    /// Lets `read` take pairs from copies of the columns, which can stay in registers.
    #[inline(always)]
    pub(super) fn read(
        self,
        frame: &[u8],
        columns: &mut [Column],
        dictionaries: &[Vec<Value>],
        read: impl FnOnce(&mut Labels<'_>),
    ) -> Result<(), Fault> {
        let mut labels = Labels {
            frame,
            positions: self.columns.map(|index| columns[usize::from(index)].position()),
            dictionaries: self.dictionaries.map(|index| &dictionaries[usize::from(index)][..]),
            choice_bits: self.choice_bits.into(),
        };
        read(&mut labels);
        let mut moves = self.columns.into_iter().zip(labels.positions);
        moves.try_for_each(|(index, position)| columns[usize::from(index)].move_to(position))
    }
}

/// Each method takes what it is asked for if that is of the simple kind, and otherwise nothing.
pub(super) struct Labels<'a> {
    frame: &'a [u8],
    positions: [usize; 3],
    dictionaries: [&'a [Value]; 2],
    choice_bits: usize,
}

impl<'a> Labels<'a> {
    /// The entry that the code at `position` refers to, and the position after that code.
    #[inline(always)]
    fn entry(&self, position: usize, dictionary: usize) -> Option<(&'a Value, usize)> {
        let (zigzag, size_bits) =
            Column::short_uvarint(self.frame, position).filter(|it| it.0 & 1 == 1)?;
        Some((self.dictionaries[dictionary].get(zigzag as usize >> 1)?, position + size_bits))
    }

    #[inline(always)]
    pub(super) fn value(&mut self, value: &mut Value) -> Option<()> {
        let choice = Column::peek_at(self.frame, self.positions[1]) >> (64 - self.choice_bits);
        // Another choice would have left something to clear.
        if choice != 1 || value.choice > 1 {
            return None;
        }
        let entry;
        (entry, self.positions[2]) = self.entry(self.positions[2], 1)?;
        self.positions[1] += self.choice_bits;
        value.choice = 1;
        value.share_text(entry);
        Some(())
    }

    #[inline(always)]
    pub(super) fn pair(&mut self, [key, value]: &mut [Value; 2]) -> Option<()> {
        let (entry, position) = self.entry(self.positions[0], 0)?;
        self.value(value)?;
        self.positions[0] = position;
        key.share_text(entry);
        Some(())
    }
}
