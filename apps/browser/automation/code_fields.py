"""Types a one-time code into one field, or into a field for each digit."""

from playwright.async_api import Locator

from apps.browser.automation import locators
from apps.browser.capture.secret_masking import MARK_FIELD
from apps.browser.one_time_codes import OneTimeCodes


async def fill(target: Locator, codes: OneTimeCodes, name: str) -> None:
    """The target matches one field, or all the fields for single digits, or the first of those."""
    await locators.wait_for(target, "visible")
    has_field_per_digit = await target.count() == codes.count_digits(name)
    fields = await target.all() if has_field_per_digit else [target]
    # Make the code last, so that it does not expire while the field is still disabled.
    await (await fields[0].element_handle()).wait_for_element_state("editable")
    for field in fields:
        await field.evaluate(MARK_FIELD, True)
    is_first_of_several = not has_field_per_digit and await target.get_attribute("maxlength") == "1"
    code = await codes.generate(name)
    if is_first_of_several:
        await target.clear()
        await target.page.keyboard.type(code)  # the page moves the focus after each digit
    else:
        for field, text in zip(fields, list(code) if has_field_per_digit else [code], strict=True):
            await field.fill(text)
