//! The grammar of filters and actions. No rule reads a nested part twice, so time is linear.

use servicebus_message::Value;
use winnow::ascii::{Caseless, digit1, multispace0};
use winnow::combinator::{
    alt, cut_err, delimited, eof, fail, not, opt, peek, preceded, repeat, separated, terminated,
};
use winnow::error::{ContextError, ErrMode};
use winnow::stream::Stateful;
use winnow::token::{none_of, one_of, take_while};
use winnow::{ModalResult, Parser};

use super::{Arithmetic, Comparison, Expression, Operator, Parsed, Property, Statement};
use crate::description::{Binding, Sql};

const MAX_LENGTH: usize = 1024;
const MAX_DEPTH: usize = 32;
const MAX_STATEMENTS: usize = 32;
const RESERVED: [&str; 10] =
    ["and", "or", "not", "is", "in", "like", "escape", "exists", "set", "remove"];

#[derive(Debug)]
struct ParserState<'a> {
    depth: usize,
    /// Each parameter, and whether the text has used it.
    parameters: Vec<(&'a Binding, bool)>,
    extension: Option<&'static str>,
}

type Input<'a> = Stateful<&'a str, ParserState<'a>>;
type Reason = ContextError<&'static str>;
type ParseResult<T> = ModalResult<T, Reason>;

trait Rule<'a, T>: Parser<Input<'a>, T, ErrMode<Reason>> {}

impl<'a, T, P: Parser<Input<'a>, T, ErrMode<Reason>>> Rule<'a, T> for P {}

pub(crate) fn parse_filter(sql: &Sql) -> Result<Parsed<Expression>, String> {
    let mut filter = parse(sql, disjunction)?;
    if !filter.syntax.all_conditions(&Expression::may_be_boolean) {
        return Err("is a value, not a condition".to_owned());
    }
    if !filter.syntax.all_conditions(&Expression::is_test) {
        filter.extension.get_or_insert("a value as a condition, without '= TRUE'");
    }
    Ok(filter)
}

pub(crate) fn parse_action(sql: &Sql) -> Result<Parsed<Vec<Statement>>, String> {
    let comma = extension(mark(","), "a comma between statements, in place of ';'");
    let statement = terminated(statement, opt(alt((mark(";"), comma))));
    let action: Parsed<Vec<_>> =
        parse(sql, need(repeat(1.., statement), "expected SET or REMOVE"))?;
    match action.syntax.len() <= MAX_STATEMENTS {
        true => Ok(action),
        false => Err(format!("has more than {MAX_STATEMENTS} statements")),
    }
}

fn parse<'a, T>(sql: &'a Sql, rule: impl Rule<'a, T>) -> Result<Parsed<T>, String> {
    let text = &*sql.text;
    if text.chars().nth(MAX_LENGTH).is_some() {
        return Err(format!("is longer than {MAX_LENGTH} characters"));
    }
    let parameters = sql.parameters.iter().map(|parameter| (parameter, false)).collect();
    let mut input =
        Input { input: text, state: ParserState { depth: 0, parameters, extension: None } };
    let mut whole = delimited(multispace0, rule, need(eof, "expected an operator or the end"));
    let syntax = whole.parse_next(&mut input).map_err(|error| {
        let before = text.strip_suffix(input.input).unwrap_or(text);
        let reason = error.into_inner().ok().and_then(|error| error.context().next().copied());
        let reason = reason.unwrap_or("unexpected text");
        format!("is invalid at character {}: {reason}", before.chars().count() + 1)
    })?;
    match input.state.parameters.iter().find(|(_, is_used)| !is_used) {
        Some((unused, _)) => Err(format!("does not use its parameter '{}'", unused.name)),
        None => Ok(Parsed { syntax, extension: input.state.extension }),
    }
}

/// Notes that the text has `what`, which Azure refuses, where `rule` matches.
fn extension<'a, T>(mut rule: impl Rule<'a, T>, what: &'static str) -> impl Rule<'a, T> {
    move |input: &mut Input<'a>| {
        let matched = rule.parse_next(input)?;
        note_if(input, true, what);
        Ok(matched)
    }
}

fn note_if(input: &mut Input, is_there: bool, what: &'static str) {
    input.state.extension = input.state.extension.or(is_there.then_some(what));
}

/// Fails for good, with `reason`, where `rule` does not match.
fn need<'a, T>(rule: impl Rule<'a, T>, reason: &'static str) -> impl Rule<'a, T> {
    cut_err(rule.context(reason))
}

fn mark<'a>(text: &'static str) -> impl Rule<'a, ()> {
    (text, multispace0).void()
}

fn is_name_part(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn keyword<'a>(word: &'static str) -> impl Rule<'a, ()> {
    (Caseless(word), not(one_of(is_name_part)), multispace0).void()
}

fn closing<'a>() -> impl Rule<'a, ()> {
    need(mark(")"), "expected ')'")
}

fn nested<'a, T>(mut rule: impl Rule<'a, T>) -> impl Rule<'a, T> {
    move |input: &mut Input<'a>| {
        if input.state.depth == MAX_DEPTH {
            return need(fail, "it is nested more than 32 levels deep").parse_next(input);
        }
        input.state.depth += 1;
        let result = rule.parse_next(input);
        input.state.depth -= 1;
        result
    }
}

fn binary(left: Expression, operator: Operator, right: Expression) -> Expression {
    Expression::Binary(Box::new(left), operator, Box::new(right))
}

/// Operands joined by operators of one precedence, from left to right.
fn chain<'a>(
    input: &mut Input<'a>,
    operand: fn(&mut Input<'a>) -> ParseResult<Expression>,
    operator: impl Rule<'a, Operator>,
) -> ParseResult<Expression> {
    let first = operand(input)?;
    let rest: Vec<_> = repeat(0.., (operator, operand)).parse_next(input)?;
    Ok(rest.into_iter().fold(first, |left, (operator, right)| binary(left, operator, right)))
}

fn disjunction(input: &mut Input) -> ParseResult<Expression> {
    chain(input, conjunction, keyword("or").value(Operator::Or))
}

fn conjunction(input: &mut Input) -> ParseResult<Expression> {
    chain(input, negation, keyword("and").value(Operator::And))
}

fn negation(input: &mut Input) -> ParseResult<Expression> {
    let negated = preceded(keyword("not"), nested(negation));
    alt((negated.map(|inner| Expression::Not(Box::new(inner))), predicate)).parse_next(input)
}

fn predicate(input: &mut Input) -> ParseResult<Expression> {
    let left = sum(input)?;
    if let Some((operator, right)) = opt((comparison, sum)).parse_next(input)? {
        return Ok(binary(left, Operator::Compare(operator), right));
    }
    let is = opt(keyword("is")).parse_next(input)?.is_some();
    let is_negated = opt(keyword("not")).parse_next(input)?.is_some();
    let test = if is {
        need(keyword("null"), "expected NULL").parse_next(input)?;
        let is_property = matches!(left, Expression::Property(_));
        note_if(input, !is_property, "IS NULL after something other than a property");
        Expression::IsNull(Box::new(left))
    } else if opt(keyword("in")).parse_next(input)?.is_some() {
        let items = separated(1.., sum, mark(","));
        let items =
            delimited(need(mark("("), "expected '('"), items, closing()).parse_next(input)?;
        Expression::In(Box::new(left), items)
    } else if opt(keyword("like")).parse_next(input)?.is_some() {
        let (pattern, escape) = (sum, opt(preceded(keyword("escape"), sum))).parse_next(input)?;
        let escape = escape.unwrap_or(Expression::Constant(Value::Null));
        Expression::Like(Box::new([left, pattern, escape]))
    } else if is_negated {
        return need(fail, "expected IN or LIKE").parse_next(input);
    } else {
        left
    };
    Ok(if is_negated { Expression::Not(Box::new(test)) } else { test })
}

fn comparison(input: &mut Input) -> ParseResult<Comparison> {
    alt((
        alt((mark("<>"), mark("!="))).value(Comparison::NotEqual),
        mark("<=").value(Comparison::LessOrEqual),
        mark(">=").value(Comparison::GreaterOrEqual),
        mark("<").value(Comparison::Less),
        mark(">").value(Comparison::Greater),
        mark("=").value(Comparison::Equal),
    ))
    .parse_next(input)
}

fn sign(input: &mut Input) -> ParseResult<Operator> {
    let sign = alt((mark("+").value(Arithmetic::Add), mark("-").value(Arithmetic::Subtract)));
    sign.map(Operator::Calculate).parse_next(input)
}

fn sum(input: &mut Input) -> ParseResult<Expression> {
    chain(input, product, sign)
}

fn product(input: &mut Input) -> ParseResult<Expression> {
    let operator = alt((
        mark("*").value(Arithmetic::Multiply),
        mark("/").value(Arithmetic::Divide),
        mark("%").value(Arithmetic::Remainder),
    ));
    chain(input, operand, operator.map(Operator::Calculate))
}

fn operand(input: &mut Input) -> ParseResult<Expression> {
    let zero = || Expression::Constant(Value::I32(0));
    let lookup = (alt((keyword("property"), keyword("p"))), mark("("));
    let exists = (keyword("exists"), need(mark("("), "expected '('"));
    let operand = alt((
        constant.map(Expression::Constant),
        (sign, nested(operand)).map(|(sign, value)| binary(zero(), sign, value)),
        delimited(mark("("), nested(disjunction), closing()),
        delimited(exists, need(property, "expected a property"), closing()).map(Expression::Exists),
        (keyword("newid"), mark("("), closing()).value(Expression::NewId),
        delimited(lookup, nested(sum), closing()).map(|name| Expression::Lookup(Box::new(name))),
        property.map(Expression::Property),
    ));
    need(operand, "expected a value or a property").parse_next(input)
}

fn constant(input: &mut Input) -> ParseResult<Value> {
    alt((
        quoted('\'', '\'').map(Value::String),
        preceded(peek(digits), need(digits.verify_map(number), "the number is out of range")),
        preceded(peek('@'), need(parameter, "the parameter has no value")),
        keyword("true").value(Value::Bool(true)),
        keyword("false").value(Value::Bool(false)),
        keyword("null").value(Value::Null),
    ))
    .parse_next(input)
}

fn parameter(input: &mut Input) -> ParseResult<Value> {
    let name = peek(('@', take_while(1.., is_name_part)).take()).parse_next(input)?;
    let mut known = input.state.parameters.iter_mut();
    let Some((parameter, is_used)) =
        known.find(|(known, _)| known.name.to_lowercase() == name.to_lowercase())
    else {
        return fail(input);
    };
    *is_used = true;
    let value = parameter.value.clone();
    (name, multispace0).value(value).parse_next(input)
}

fn digits<'a>(input: &mut Input<'a>) -> ParseResult<&'a str> {
    let bare_point = alt(((digit1, '.').void(), ('.', digit1).void()));
    let mantissa = alt((
        (digit1, '.', digit1).void(),
        extension(bare_point, "a decimal point without a digit on both sides"),
        digit1.void(),
    ));
    let exponent = (one_of(['e', 'E']), opt(one_of(['+', '-'])), digit1);
    terminated((opt('-'), mantissa, opt(exponent)).take(), multispace0).parse_next(input)
}

fn number(text: &str) -> Option<Value> {
    match text.contains(['.', 'e', 'E']) {
        true => text.parse().ok().filter(|value: &f64| value.is_finite()).map(Value::F64),
        false => text.parse().ok().map(Value::I64),
    }
}

/// Text between two marks, in which a doubled closing mark stands for itself.
fn quoted<'a>(open: char, close: char) -> impl Rule<'a, String> {
    let character = alt((none_of(close), (close, close).value(close)));
    let end = (need(close, "a quote or bracket is not closed"), multispace0);
    delimited(open, repeat(0.., character), end)
}

fn name(input: &mut Input) -> ParseResult<String> {
    let is_allowed = |word: &str| !RESERVED.iter().any(|other| other.eq_ignore_ascii_case(word));
    let start = one_of(|c: char| c.is_alphabetic() || c == '_');
    let word = (start, take_while(0.., |c| is_name_part(c) || c == '.')).take();
    let Some(word) = opt(terminated(word.verify(is_allowed), multispace0)).parse_next(input)?
    else {
        return alt((quoted('[', ']'), quoted('"', '"'))).parse_next(input);
    };
    note_if(input, word.contains('.'), "a name with a dot in it that is not in [brackets]");
    Ok(word.to_owned())
}

fn property(input: &mut Input) -> ParseResult<Property> {
    if opt(Caseless("sys.")).parse_next(input)?.is_none() {
        return preceded(opt(Caseless("user.")), name).map(Property::User).parse_next(input);
    }
    let system = name.verify_map(|name| Some((Property::system(&name)?, name)));
    let (property, name) = need(system, "there is no such system property").parse_next(input)?;
    note_if(input, name.eq_ignore_ascii_case("subject"), "sys.Subject in place of sys.Label");
    Ok(property)
}

fn statement(input: &mut Input) -> ParseResult<Statement> {
    let settable = property.verify(Property::is_settable);
    let removable = property.verify_map(|property| match property {
        Property::User(name) => Some(name),
        _ => None,
    });
    let target = need(settable, "expected a property that can be set");
    alt((
        (keyword("set"), target, need(mark("="), "expected '='"), sum)
            .map(|((), target, (), value)| Statement::Set(target, value)),
        preceded(keyword("remove"), need(removable, "expected a user property"))
            .map(Statement::Remove),
    ))
    .parse_next(input)
}

impl Expression {
    /// Whether `check` holds for each part that AND, OR and NOT join.
    fn all_conditions(&self, check: &impl Fn(&Self) -> bool) -> bool {
        match self {
            Self::Binary(left, Operator::And | Operator::Or, right) => {
                left.all_conditions(check) && right.all_conditions(check)
            }
            Self::Not(inner) => inner.all_conditions(check),
            _ => check(self),
        }
    }

    fn is_test(&self) -> bool {
        use Expression::{Binary, Exists, In, IsNull, Like};
        matches!(
            self,
            Binary(_, Operator::Compare(_), _) | Exists(_) | IsNull(_) | In(..) | Like(_)
        )
    }

    fn may_be_boolean(&self) -> bool {
        use Expression::{Constant, Lookup, Property};
        self.is_test() || matches!(self, Constant(Value::Bool(_)) | Property(_) | Lookup(_))
    }
}
