//! `LIKE` patterns.

#[derive(Clone, Copy, PartialEq)]
enum Piece {
    AnyRun,
    AnyOne,
    Exactly(char),
}

/// Whether `text` matches. Only the last `%` is ever gone back to, so time is at worst the
/// product of the two lengths.
pub(super) fn like(text: &str, pattern: &str, escape: Option<char>) -> bool {
    let pattern = pieces(pattern, escape);
    let (mut rest, mut position) = (text.chars(), 0);
    let mut last_run = None;
    loop {
        let piece = pattern.get(position).copied();
        position += 1;
        if piece == Some(Piece::AnyRun) {
            last_run = Some((rest.clone(), position));
            continue;
        }
        match (piece, rest.next()) {
            (None, None) => return true,
            (_, None) => return false,
            (Some(Piece::AnyOne), _) => {}
            (Some(Piece::Exactly(wanted)), Some(found)) if wanted == found => {}
            _ => {
                let Some((run_end, after_run)) = &mut last_run else {
                    return false;
                };
                run_end.next();
                (rest, position) = (run_end.clone(), *after_run);
            }
        }
    }
}

fn pieces(pattern: &str, escape: Option<char>) -> Vec<Piece> {
    let mut characters = pattern.chars();
    let next = || {
        Some(match characters.next()? {
            c if Some(c) == escape => Piece::Exactly(characters.next()?),
            '%' => Piece::AnyRun,
            '_' => Piece::AnyOne,
            c => Piece::Exactly(c),
        })
    };
    std::iter::from_fn(next).collect()
}
