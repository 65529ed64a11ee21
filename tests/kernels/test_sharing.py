import numpy as np

from vl_kernels.sharing import Group, choose_groups, listed_groups, sharing_table

PAGE = 16


def groups_of(*sequences):
    """Each sequence is a list of parts, as (name, pages). Parts of one name have the same pages."""
    pages = [np.concatenate([10000 * name + np.arange(count) for name, count in parts]) for parts in sequences]
    return sorted((prefix // PAGE, sorted(members)) for prefix, members in choose_groups(pages, PAGE))


def test_each_document_gets_a_group_and_the_rest_share_the_system_prompt():
    system, first, second = (0, 20), (1, 500), (2, 300)
    documents = [[system, document, (10 + i, 2)] for i, document in enumerate([first, second, first, second, first])]
    assert groups_of(*documents, [system, (3, 9)], [system, (4, 40)], [(5, 600)]) == [
        (20, [5, 6]),
        (320, [1, 3]),
        (520, [0, 2, 4]),
    ]


def test_choices_join_their_documents_group_unless_their_own_prefix_saves_more():
    document, other = (0, 100), [(0, 100), (9, 1)]
    assert groups_of(*[[document, (1, 2), (2 + i, 1)] for i in range(3)], other) == [(100, [0, 1, 2, 3])]
    assert groups_of(*[[document, (1, 90), (2 + i, 1)] for i in range(3)], other) == [(190, [0, 1, 2])]


def test_a_short_prefix_and_pages_that_are_equal_only_further_on_are_not_shared():
    assert groups_of([(0, 15), (1, 30)], [(0, 15), (2, 30)], [(0, 15)]) == []
    assert groups_of([(0, 1), (2, 30)], [(1, 1), (2, 30)]) == []


def test_a_table_lists_each_run_once_and_zeros_pad_it():
    table = sharing_table(np.array([1, 3, 1, 2]), [Group(256, [3, 0])])
    assert list(listed_groups(np.pad(table, ((0, 1), (0, 0))).tolist())) == [
        (256, [range(5, 7), range(1)]),
        (0, [range(1, 4)]),
        (0, [range(4, 5)]),
        (0, [range(7, 8)]),
    ]
