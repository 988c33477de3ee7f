//! How a batch is divided, so that a failure falls only on the message that causes it, and no message
//! of a session passes another. It does no I/O.

use crate::transaction::MAX_SENDS_IN_TRANSACTION;

/// Where a message of a batch stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Uncalled,
    Succeeded {
        sends: usize,
        sets_state: bool,
    },
    /// Its call failed, and nothing says because of which message.
    FailedTogether,
    /// It has a failure of its own, or goes back.
    InTheWay,
    /// Nothing is left to do for it, and it holds up no other.
    Gone,
}

pub(super) trait Member {
    fn mark(&self) -> Mark;

    /// Has the handler called for it again, unless it is settled.
    fn forget_result(&mut self);
}

#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub(super) in_order: bool,
    pub(super) atomic: bool,
}

/// The parts in the order in which they go on. The first is either to be called or to be concluded
/// as a whole, and the others are divided again when their turn comes.
pub(super) fn divide<M: Member>(batch: Vec<M>, rules: Rules) -> Vec<Vec<M>> {
    let mut parts =
        if rules.in_order { in_order(batch, rules.atomic) } else { in_any_order(batch) };
    parts.retain(|part| !part.is_empty());
    parts
}

/// Whether one transaction can take all that these messages send.
pub(super) fn fits_transaction<M: Member>(batch: &[M]) -> bool {
    batch.iter().map(sends).sum::<usize>() <= MAX_SENDS_IN_TRANSACTION
}

fn in_any_order<M: Member>(mut batch: Vec<M>) -> Vec<Vec<M>> {
    let mut take = |mark| batch.extract_if(.., |it| it.mark() == mark).collect::<Vec<_>>();
    let (uncalled, [first, second]) = (take(Mark::Uncalled), halves(take(Mark::FailedTogether)));
    vec![batch, uncalled, first, second]
}

fn in_order<M: Member>(mut batch: Vec<M>, atomic: bool) -> Vec<Vec<M>> {
    // What the call did for the earlier messages cannot be told from what it did for the later.
    let is_entangled =
        atomic || has(&batch, |mark| matches!(mark, Mark::Succeeded { sets_state: true, .. }));
    let blocker = batch.iter().position(|it| it.mark() == Mark::InTheWay);
    let mut blocking = batch.split_off(blocker.unwrap_or(batch.len()));
    let mut behind = blocking.split_off(blocking.len().min(1));
    behind.iter_mut().for_each(M::forget_result);
    if is_entangled && blocker.is_some() {
        batch.iter_mut().filter(|it| it.mark() != Mark::FailedTogether).for_each(M::forget_result);
    }
    let mut parts = if has(&batch, |mark| mark == Mark::FailedTogether) {
        halves(batch).into()
    } else if atomic && !fits_transaction(&batch) {
        transactions(batch)
    } else {
        alike(batch).into()
    };
    parts.extend([blocking, behind]);
    parts
}

/// Two parts to be called again, with about as many of the failed messages each.
fn halves<M: Member>(mut batch: Vec<M>) -> [Vec<M>; 2] {
    let failed: Vec<usize> =
        (0..batch.len()).filter(|at| batch[*at].mark() == Mark::FailedTogether).collect();
    batch.iter_mut().for_each(M::forget_result);
    let second = batch.split_off(failed.get(failed.len() / 2).copied().unwrap_or_default());
    [batch, second]
}

/// Parts to be called again, each of which sent no more than a transaction takes.
fn transactions<M: Member>(batch: Vec<M>) -> Vec<Vec<M>> {
    let (mut parts, mut sent) = (Vec::<Vec<M>>::new(), 0);
    for mut message in batch {
        let count = sends(&message);
        message.forget_result();
        sent += count;
        match parts.last_mut() {
            Some(part) if sent <= MAX_SENDS_IN_TRANSACTION => part.push(message),
            _ => {
                parts.push(vec![message]);
                sent = count;
            }
        }
    }
    parts
}

/// Cuts before the first message that is to be called while those before it are not, or the reverse.
fn alike<M: Member>(mut batch: Vec<M>) -> [Vec<M>; 2] {
    let mut marks = batch.iter().map(M::mark).enumerate().filter(|(_, mark)| *mark != Mark::Gone);
    let is_call = marks.next().is_some_and(|(_, mark)| mark == Mark::Uncalled);
    let change = marks.find(|(_, mark)| (*mark == Mark::Uncalled) != is_call).map(|(at, _)| at);
    let rest = batch.split_off(change.unwrap_or(batch.len()));
    [batch, rest]
}

fn has<M: Member>(batch: &[M], is: impl Fn(Mark) -> bool) -> bool {
    batch.iter().any(|it| is(it.mark()))
}

fn sends<M: Member>(message: &M) -> usize {
    if let Mark::Succeeded { sends, .. } = message.mark() { sends } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `u`ncalled, failed `t`ogether, in the `w`ay, `g`one, or succeeded: with `s`tate, or with 20 sends
    /// for each unit of a digit.
    impl Member for char {
        fn mark(&self) -> Mark {
            match self {
                'u' => Mark::Uncalled,
                't' => Mark::FailedTogether,
                'w' => Mark::InTheWay,
                'g' => Mark::Gone,
                's' => Mark::Succeeded { sends: 0, sets_state: true },
                digit => Mark::Succeeded {
                    sends: 20 * digit.to_digit(10).unwrap() as usize,
                    sets_state: false,
                },
            }
        }

        fn forget_result(&mut self) {
            if *self != 'g' {
                *self = 'u';
            }
        }
    }

    fn divided(batch: &str, in_order: bool, atomic: bool) -> String {
        let parts = divide(batch.chars().collect(), Rules { in_order, atomic });
        parts.into_iter().map(String::from_iter).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn without_sessions_what_is_known_goes_first_and_a_shared_failure_is_halved() {
        assert_eq!(divided("0w0g", false, false), "0w0g");
        assert_eq!(divided("ttwttt", false, false), "w uu uuu");
        assert_eq!(divided("tw", false, false), "w u");
        assert_eq!(divided("u0u", false, true), "0 uu");
        assert_eq!(divided("555", false, true), "555");
    }

    #[test]
    fn in_a_session_nothing_passes_a_message_that_is_in_the_way() {
        assert_eq!(divided("0g0w00", true, false), "0g0 w uu");
        assert_eq!(divided("w0", true, false), "w u");
        assert_eq!(divided("gttttwt", true, false), "guu uu w u");
        assert_eq!(divided("00uu0", true, false), "00 uu0");
    }

    #[test]
    fn the_messages_before_it_run_again_if_their_effects_cannot_be_told_apart() {
        assert_eq!(divided("00w0", true, true), "uu w u");
        assert_eq!(divided("00ws", true, false), "uu w u");
        assert_eq!(divided("000s", true, false), "000s");
    }

    #[test]
    fn too_many_sends_for_one_transaction_are_cut_to_fit_in_one_step() {
        assert_eq!(divided("2214505", true, true), "uuu u uu u");
        assert_eq!(divided("221", true, true), "221");
        assert_eq!(divided("2214505", true, false), "2214505");
    }
}
