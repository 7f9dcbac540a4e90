import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.console.live.budget import MAX_CREDIT_S, RATE, PageBudget, distribute_credit

accounts = st.lists(st.builds(PageBudget, st.floats(-5, MAX_CREDIT_S), st.floats(0.01, 20)), max_size=30)


@given(accounts, st.floats(0, 100))
def test_the_whole_rate_is_given_and_no_more(accounts, elapsed_s):
    before = [budget.credit_s for budget in accounts]
    distribute_credit(elapsed_s, accounts)
    given_s = [budget.credit_s - had for budget, had in zip(accounts, before, strict=True)]
    assert sum(given_s) == pytest.approx(min(RATE * elapsed_s, sum(MAX_CREDIT_S - had for had in before)), abs=1e-9)
    assert all(seconds >= -1e-9 for seconds in given_s)
    assert all(budget.credit_s <= MAX_CREDIT_S + 1e-9 for budget in accounts)


def test_shares_follow_weight_and_not_debt():
    expensive, popular, quiet = PageBudget(-100, 1), PageBudget(-1, 3), PageBudget(MAX_CREDIT_S, 50)
    distribute_credit(1, [expensive, popular, quiet])
    assert [expensive.credit_s, popular.credit_s] == pytest.approx([-100 + RATE / 4, -1 + 3 * RATE / 4])
    assert quiet.credit_s == MAX_CREDIT_S


def test_a_page_that_is_not_in_debt_counts_as_a_whole_user():
    modest, busy = PageBudget(0.001, 0.1), PageBudget(-1, 9)
    distribute_credit(1, [modest, busy])
    assert modest.credit_s == pytest.approx(0.001 + RATE / 10)


def test_a_slow_statement_is_paid_for_and_a_chance_delay_is_not():
    account = PageBudget(0)
    account.charge(1, {"quick": 0, "slow": 10})
    account.charge(1, {"quick": 500, "slow": 12})
    assert account.credit_s == -22
