from xml.etree import ElementTree

from paceline import Mix, Plan


def test_a_notebook_shows_the_tables_of_the_description_with_names_as_text():
    name = "<b>&$x$"
    plan = Plan(Mix({name: range(6), "code": range(2)}), batch_size=[2, 4], epochs=2, seed=5)
    page = ElementTree.fromstring(plan._repr_html_())
    assert page.findtext("p/b") == "Plan of 8 samples: 4 + 2 = 6 steps, with seed 5"
    cells = [[cell.text for cell in row] for row in page.iterfind("table/tbody/tr")]
    assert cells[1:3] == [["1", "8", "4", "2", "4-5"], [name, "6", "12", "75.0%", "2.00"]]
